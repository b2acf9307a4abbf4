#include "bindings/tensorflow/c_api.h"

#include <dlfcn.h>
#include <pthread.h>

#include <utility>

#include "engine/operations/arguments.h"

namespace hvd::tf {
namespace {

template <typename Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) throw std::runtime_error(std::string("its C API lacks ") + name);
}

bool on_this_stack(const void* address) {
  thread_local const std::pair<uintptr_t, size_t> stack = [] {
    pthread_attr_t attributes;
    void* base = nullptr;
    size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstack(&attributes, &base, &size);
      pthread_attr_destroy(&attributes);
    } else {
      // The main thread's bounds come from /proc. The callers' frames lie just above this one.
      base = __builtin_frame_address(0);
      size = size_t{1} << 20;
    }
    return std::pair(reinterpret_cast<uintptr_t>(base), size);
  }();
  return reinterpret_cast<uintptr_t>(address) - stack.first < stack.second;
}

}  // namespace

Api api;

void load_api(const std::string& library) {
  void* const handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) throw std::runtime_error("it has not loaded " + library);
#define HVD_TF_FIND(name, ...) find(handle, "TF_" #name, api.name);
  HVD_TF_FUNCTIONS(HVD_TF_FIND)
#undef HVD_TF_FIND
}

Status* Checked::from(const std::exception& error) const {
  Code code = Code::kUnknown;
  if (const auto* const coded = dynamic_cast<const Error*>(&error)) {
    code = coded->code;
  } else if (dynamic_cast<const std::invalid_argument*>(&error) != nullptr) {
    code = Code::kInvalidArgument;
  } else if (dynamic_cast<const Unsupported*>(&error) != nullptr) {
    code = Code::kUnimplemented;
  }
  api.SetStatus(status_, code, error.what());
  return status_;
}

void Checked::check() const {
  const Code code = api.GetCode(status_);
  if (code != Code::kOk) throw Error(code, api.Message(status_));
}

std::function<void()> keep(DoneCallback* done) {
  // Before 2.22 it is the address of a std::function in the caller's frame.
  if (on_this_stack(done)) return std::move(*reinterpret_cast<std::function<void()>*>(done));
  return [done] { api.RunAsyncOpKernelDoneCallback(done); };
}

}  // namespace hvd::tf
