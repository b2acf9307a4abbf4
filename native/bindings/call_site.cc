#include "bindings/call_site.h"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "bindings/text.h"

namespace py = pybind11;

namespace hvd {
namespace {

struct Code {
  py::object object;  // keeps its address from being reused
  std::string path;
  bool in_library = false;
  std::unordered_map<int, Site> sites;  // by instruction
};

struct Known {
  std::vector<std::string> library_folders;
  std::unordered_map<PyObject*, Code> codes;
};

Known& known() {
  // Never destroyed, because the interpreter is gone by then.
  static auto* const instance = new Known;
  return *instance;
}

Code& code_of(PyFrameObject* frame) {
  auto object =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  auto& [folders, codes] = known();
  if (const auto found = codes.find(object.ptr()); found != codes.end()) return found->second;

  constexpr size_t kMostCodes = 4096;  // programs can make new code without end
  if (codes.size() >= kMostCodes) std::exchange(codes, {}).clear();
  Code code{.object = object, .path = encode_text(object.attr("co_filename")), .sites = {}};
  code.in_library = std::ranges::any_of(
      folders, [&](const std::string& folder) { return code.path.starts_with(folder); });
  return codes.try_emplace(object.ptr(), std::move(code)).first->second;
}

int position_in(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);  // finding the line means decoding a table
#else
  return PyFrame_GetLineNumber(frame);
#endif
}

}  // namespace

Site call_site() {
  auto held = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    if (code_of(frame).in_library) {
      auto* const caller = reinterpret_cast<PyObject*>(PyFrame_GetBack(frame));
      if (caller != nullptr) {
        held = py::reinterpret_steal<py::object>(caller);
        continue;
      }
    }
    Code& code = code_of(frame);
    Site& site = code.sites[position_in(frame)];
    if (!site) {
      site = std::make_shared<const std::string>(code.path + ":" +
                                                 std::to_string(PyFrame_GetLineNumber(frame)));
    }
    return site;
  }
  return nullptr;
}

void add_library_folder(const std::string& folder) {
  known().library_folders.push_back(folder);
  std::exchange(known().codes, {}).clear();
}

}  // namespace hvd
