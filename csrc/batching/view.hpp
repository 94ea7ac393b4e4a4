// Reads NumPy arrays and DLPack tensors into one plain form.
#pragma once

#include <pybind11/numpy.h>

#include <forward_list>
#include <string>

#include "table.hpp"
#include "third_party/dlpack.h"

namespace tb {

namespace py = pybind11;

constexpr char kBfloatKind = 'E';
constexpr char kKindsByCode[] = "iuf?E?b";  // The kind for each of DLPack's type codes.
constexpr char kCapsuleName[] = "dltensor";

struct View : Source {
  char kind;            // NumPy's letter, kBfloatKind, or '?' for a type that cannot be batched
  int32_t device_type;  // 0 for a NumPy array
  int32_t device_id;

  bool on_host() const { return device_type != kDLCUDA; }
};

inline std::string type_name(char kind, int64_t itemsize) {
  const std::string bits = std::to_string(8 * itemsize);
  switch (kind) {
    case 'b':
      return "BOOL";
    case 'i':
      return "INT" + bits;
    case 'u':
      return "UINT" + bits;
    case 'f':
      return "FP" + bits;
    case 'O':
      return "BYTES";
    case kBfloatKind:
      return "BF16";
    default:
      return "an unsupported type";
  }
}

inline std::string text(const int64_t* shape, size_t rank) {
  std::string result = "[";
  for (size_t i = 0; i < rank; ++i) result += (i ? ", " : "") + std::to_string(shape[i]);
  return result + "]";
}

// The value under `name` in a mapping, or a null object.
inline py::object lookup(py::handle mapping, py::handle name) {
  if (!PyDict_CheckExact(mapping.ptr())) {
    return mapping.contains(name) ? py::object(mapping[name]) : py::object();
  }
  PyObject* value = PyDict_GetItemWithError(mapping.ptr(), name.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

// Keeps alive whatever its views point to.
class Viewer {
 public:
  void reserve(size_t views) { owners_.reserve(views); }

  View view(py::object value) {
    const py::handle handle = value;
    owners_.push_back(std::move(value));
    return py::isinstance<py::array>(handle) ? from_numpy(handle) : from_dlpack(handle);
  }

 private:
  View from_numpy(py::handle value) {
    static_assert(sizeof(py::ssize_t) == sizeof(int64_t), "a 64-bit platform is required");
    const auto array = py::reinterpret_borrow<py::array>(value);
    const py::dtype dtype = array.dtype();
    if (!dtype.is(dtype_)) {
      dtype_ = dtype;
      kind_ = dtype.kind();
      itemsize_ = dtype.itemsize();
      if (kind_ == 'V' && dtype.attr("name").cast<std::string>() == "bfloat16") kind_ = kBfloatKind;
      const bool swapped = dtype.byteorder() == '>';
      if (swapped || itemsize_ > 8 || !std::strchr("biufOE", kind_)) kind_ = '?';
    }
    return {
        {static_cast<const uint8_t*>(array.data()), reinterpret_cast<const int64_t*>(array.shape()),
         reinterpret_cast<const int64_t*>(array.strides()), static_cast<int>(array.ndim()),
         itemsize_},
        kind_,
        0,
        0};
  }

  DLTensor describe(py::handle value) {
    if (void* found = pointer(value, kCapsuleName)) {
      return static_cast<DLManagedTensor*>(found)->dl_tensor;
    }
    const py::handle type = py::type::handle_of(value);
    if (!type.is(type_)) {
      type_ = type;
      is_neg_ = py::getattr(type, "is_neg", py::none());
      const py::object api = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
      exchange_ = static_cast<const DLPackExchangeAPI*>(pointer(api, "dlpack_exchange_api"));
    }
    // torch can negate a view by a flag, which DLPack does not carry.
    if (!is_neg_.is_none() && is_neg_(value).ptr() == Py_True) {
      throw py::type_error("expected a tensor whose negation is resolved");
    }
    if (exchange_ && exchange_->header.version.major == DLPACK_MAJOR_VERSION &&
        exchange_->dltensor_from_py_object_no_sync) {
      DLTensor tensor;
      if (exchange_->dltensor_from_py_object_no_sync(value.ptr(), &tensor) != 0) {
        throw py::error_already_set();
      }
      return tensor;
    }
    if (py::hasattr(value, "__dlpack__")) {
      owners_.push_back(value.attr("__dlpack__")());
      if (void* found = pointer(owners_.back(), kCapsuleName)) {
        return static_cast<DLManagedTensor*>(found)->dl_tensor;
      }
    }
    throw py::type_error(std::string("expected an array or a tensor, got ") +
                         Py_TYPE(value.ptr())->tp_name);
  }

  static void* pointer(py::handle capsule, const char* name) {
    if (!PyCapsule_IsValid(capsule.ptr(), name)) return nullptr;
    return PyCapsule_GetPointer(capsule.ptr(), name);
  }

  View from_dlpack(py::handle value) {
    const DLTensor tensor = describe(value);
    const int32_t device = tensor.device.device_type;
    if (device != kDLCPU && device != kDLCUDA && device != kDLCUDAHost) {
      throw py::type_error("expected a tensor on the CPU or a CUDA device");
    }
    const int64_t itemsize = tensor.dtype.bits / 8;
    const bool plain = tensor.dtype.lanes == 1 && tensor.dtype.code <= kDLBool && itemsize > 0;
    const char kind = plain && itemsize <= 8 ? kKindsByCode[tensor.dtype.code] : '?';
    const int rank = tensor.ndim;
    Shape& sizes = sizes_.emplace_front(2 * rank);
    int64_t dense = itemsize;
    for (int i = rank - 1; i >= 0; --i) {
      sizes[i] = tensor.shape[i];
      sizes[rank + i] = tensor.strides ? times(tensor.strides[i], itemsize) : dense;
      if (!tensor.strides) dense = times(dense, sizes[i]);
    }
    const auto* data = static_cast<const uint8_t*>(tensor.data);
    if (!data && !is_empty(sizes.data(), rank)) throw py::type_error("the tensor has no data");
    return {{data + tensor.byte_offset, sizes.data(), sizes.data() + rank, rank, itemsize},
            kind,
            device,
            tensor.device.device_id};
  }

  std::vector<py::object> owners_;
  std::forward_list<Shape> sizes_;
  // The last dtype and tensor type seen: a list nearly always repeats them.
  py::object dtype_;
  char kind_ = '?';
  int64_t itemsize_ = 0;
  py::handle type_;
  py::object is_neg_;
  const DLPackExchangeAPI* exchange_ = nullptr;
};

}  // namespace tb
