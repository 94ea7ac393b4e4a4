// The part of the DLPack ABI (major version 1) that is needed to read a tensor.
#pragma once

#include <cstdint>

namespace tb::dlpack {

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4, kBool = 6 };

// Also the first member of the struct that a "dltensor" capsule points to.
struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // in elements; may be null for a dense tensor
  uint64_t byte_offset;
};

// What `__dlpack_c_exchange_api__` points to. It describes a tensor with no call into Python.
struct Exchange {
  uint32_t major;
  uint32_t minor;
  void* previous;
  void* unused[3];
  int (*describe)(void* object, Tensor* out);  // may be null
};

}  // namespace tb::dlpack
