#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace hvd {

// A library that is loaded at run time. It stays loaded, since it may have started threads.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& path)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
  }

  static bool is_loaded(const std::string& name) {
    return dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
  }

  template <typename Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr) throw std::runtime_error(path_ + " is too old: it lacks " + symbol);
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace hvd
