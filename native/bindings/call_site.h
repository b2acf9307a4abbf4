#pragma once

#include <string>

#include "engine/request.h"

// Both need the GIL.

namespace hvd {

// The innermost Python line that is not in a library folder. Cheap once that line has been seen.
Site call_site();
void add_library_folder(const std::string& folder);

}  // namespace hvd
