// A dense FP32 tensor on the CPU, which torch has lent through DLPack.
//
// Unlike a NumPy view, that costs next to nothing, and leaves the tensor's owner free to resize it.
#pragma once

#include <pybind11/pybind11.h>

#include "third_party/dlpack.h"

namespace tb {

// The capsule keeps its values alive.
struct DenseTensor {
  float* data = nullptr;
  const int64_t* shape = nullptr;
  int64_t axes = 0, size = 1;

  DenseTensor(const pybind11::capsule& capsule) {
    const auto* managed =
        static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    if (!managed) throw pybind11::error_already_set();
    const DLTensor& tensor = managed->dl_tensor;
    shape = tensor.shape, axes = tensor.ndim;
    bool is_dense = true;
    for (int64_t axis = axes; axis--; size *= shape[axis]) {
      is_dense &= !tensor.strides || shape[axis] == 1 || tensor.strides[axis] == size;
    }
    if (tensor.device.device_type != kDLCPU || tensor.dtype.code != kDLFloat ||
        tensor.dtype.bits != 32 || (size && !(is_dense && tensor.data))) {
      throw pybind11::value_error("expected a dense CPU tensor of FP32");
    }
    if (size) data = reinterpret_cast<float*>(static_cast<char*>(tensor.data) + tensor.byte_offset);
  }
};

}  // namespace tb
