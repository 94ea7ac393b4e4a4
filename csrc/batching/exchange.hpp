// Passes host arrays to and from Triton through DLPack, for what its NumPy bridge cannot carry.
#pragma once

#include "arrays.hpp"

namespace tb {

// A dense, aligned copy of the host tensor in a capsule. NumPy has no BF16 type of its own.
inline py::array from_dlpack(const py::capsule& capsule, const py::dtype& bfloat16) {
  Viewer viewer;
  const View view = viewer.view(capsule);
  if (!view.on_host() || view.kind == '?') throw py::type_error("expected numbers on the host");
  const py::dtype dtype =
      view.kind == kBfloatKind ? bfloat16 : py::dtype(view.kind + std::to_string(view.itemsize));
  py::array array = new_array(dtype, Shape(view.shape, view.shape + view.rank));
  if (view.rank == 0) {
    std::memcpy(bytes_of(array), view.data, view.itemsize);
  } else if (array.size() > 0) {
    Table table;
    table.add(view, bytes_of(array), view.shape);
    run(table);
  }
  return array;
}

// A capsule that shares a dense array's memory. NumPy's own would kill Triton's Python process,
// which gives a consumed capsule a name that NumPy 1 does not expect.
inline py::capsule to_dlpack(const py::array& array) {
  struct Exported {
    DLManagedTensor managed;
    py::array owner;
    Shape shape;
  };
  Viewer viewer;
  const View view = viewer.view(array);
  const size_t code = std::string(kKindsByCode).find(view.kind);
  if (view.kind == '?' || code == std::string::npos || !(array.flags() & py::array::c_style)) {
    throw py::type_error("expected a dense array of numbers");
  }
  auto* exported = new Exported{{}, array, Shape(view.shape, view.shape + view.rank)};
  DLTensor& tensor = exported->managed.dl_tensor;
  tensor.data = const_cast<uint8_t*>(view.data);
  tensor.device = {kDLCPU, 0};
  tensor.ndim = view.rank;
  tensor.dtype = {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * view.itemsize), 1};
  tensor.shape = exported->shape.data();
  exported->managed.manager_ctx = exported;
  exported->managed.deleter = [](DLManagedTensor* self) {
    const py::gil_scoped_acquire held;
    delete static_cast<Exported*>(self->manager_ctx);
  };
  return py::capsule(&exported->managed, kCapsuleName, [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, kCapsuleName)) return;  // Its consumer calls the deleter.
    auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
    managed->deleter(managed);
  });
}

// Marks the tensor in a capsule as dense, which to DLPack is a tensor without strides.
inline void drop_strides(const py::capsule& capsule) {
  auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  if (!managed) throw py::error_already_set();
  managed->dl_tensor.strides = nullptr;
}

}  // namespace tb
