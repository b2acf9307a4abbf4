#pragma once

#include <cstdint>

// The binary layout of DLPack's unversioned tensor, which travels in a capsule named "dltensor".

namespace hvd::dlpack {

constexpr const char* kCapsuleName = "dltensor";

constexpr int32_t kCpu = 1;
constexpr int32_t kCuda = 2;
constexpr int32_t kPinnedHost = 3;
constexpr int32_t kCudaManaged = 13;

enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBool = 6 };

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
  void* manager;
  void (*deleter)(Tensor*);
};

// The C exchange API, which a tensor's type may offer in a capsule.
constexpr const char* kExchangeCapsuleName = "dlpack_exchange_api";

struct Exchange {
  // Fills all but `manager` and `deleter`, and owns nothing. Sets a Python error unless it gives 0.
  using View = int (*)(void* object, Tensor* tensor);

  uint32_t major;
  uint32_t minor;
  void* older_api;
  void* allocate;
  void* export_tensor;
  void* import_tensor;
  View view;  // may be null
};

}  // namespace hvd::dlpack
