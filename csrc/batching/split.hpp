// Cuts a batched array into one dense array per request.
#pragma once

#include <optional>
#include <utility>

#include "arrays.hpp"

namespace tb {

using Shapes = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

inline bool is_dense(const Source& source) {
  int64_t stride = source.itemsize;
  for (int i = source.rank - 1; i >= 0; stride *= source.shape[i--]) {
    if (source.shape[i] != 1 && source.strides[i] != stride) return false;
  }
  return true;
}

// Part i has shape `shapes[i]` and starts where the rows of the part before it end. In a `flat`
// array the first two axes of the parts lie end to end on one axis. Parts that are not `wanted`
// are None. With `borrow`, a part that is dense already shares the array's memory.
inline py::list split(const py::array& array, const Shapes& shapes, bool left, bool flat,
                      const std::optional<std::vector<bool>>& wanted, bool borrow) {
  Viewer viewer;
  const View whole = viewer.view(array);
  const int rank = whole.rank + flat;
  const auto count = static_cast<size_t>(shapes.ndim() == 2 ? shapes.shape(0) : 0);
  if (whole.kind == '?' || whole.rank == 0 || shapes.ndim() != 2 || shapes.shape(1) != rank ||
      (wanted && wanted->size() != count)) {
    throw py::value_error("the parts' shapes do not match the array");
  }
  const py::dtype dtype = array.dtype();
  const bool objects = whole.kind == 'O';
  Shape strides(rank), shape(rank);
  std::copy_n(whole.strides, whole.rank, strides.begin() + flat);
  py::list parts(count);
  Table table;
  int64_t start = 0;
  for (size_t i = 0; i < count; ++i) {
    std::copy_n(shapes.data(i, 0), rank, shape.begin());
    const int64_t first = start;
    start = plus(start, flat ? times(shape[0], shape[1]) : shape[0]);
    bool inside = start <= whole.shape[0] && *std::min_element(shape.begin(), shape.end()) >= 0;
    for (int axis = 1; axis < whole.rank; ++axis) inside &= shape[axis + flat] <= whole.shape[axis];
    if (!inside) throw py::value_error("a part lies outside the array");
    if (wanted && !(*wanted)[i]) {
      parts[i] = py::none();
      continue;
    }
    if (is_empty(shape.data(), rank)) {
      parts[i] = new_array(dtype, shape);
      continue;
    }
    const uint8_t* data = whole.data + first * whole.strides[0];
    for (int axis = 1; left && axis < whole.rank; ++axis) {
      data += (whole.shape[axis] - shape[axis + flat]) * whole.strides[axis];
    }
    if (flat) strides[0] = shape[1] * strides[1];
    const Source source{data, shape.data(), strides.data(), rank, whole.itemsize};
    if (borrow && is_dense(source)) {
      parts[i] = py::array(dtype, shape, data, array);
      continue;
    }
    py::array part = new_array(dtype, shape);
    table.add(source, bytes_of(part), shape.data());
    if (objects) {
      run(std::exchange(table, {}), true);
      adopt_objects(part);
    }
    parts[i] = std::move(part);
  }
  run(table);
  return parts;
}

// The same for whole rows. Column 0 of `sent` holds the rows of each part.
inline py::list split_rows(const py::array& array, const Shapes& sent,
                           const std::optional<std::vector<bool>>& wanted, bool borrow) {
  if (sent.ndim() != 2 || sent.shape(1) < 1 || array.ndim() < 1) {
    throw py::value_error("the parts' shapes do not match the array");
  }
  const py::ssize_t count = sent.shape(0), rank = array.ndim();
  Shapes shapes({count, rank});
  for (py::ssize_t i = 0; i < count; ++i) {
    std::copy_n(array.shape(), rank, shapes.mutable_data(i, 0));
    *shapes.mutable_data(i, 0) = *sent.data(i, 0);
  }
  return split(array, shapes, false, false, wanted, borrow);
}

}  // namespace tb
