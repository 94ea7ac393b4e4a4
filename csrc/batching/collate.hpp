// Collates a list of requests: data, padding, masks and lengths in one pass.
#pragma once

#include <pybind11/stl.h>

#include "arrays.hpp"
#include "field.hpp"

namespace tb {

// One input across all requests, measured before anything is allocated.
struct Column {
  const Field* field;
  std::vector<View> views{};
  Shape padded{};  // [rows, ...], with the longest size on each variable axis
  Shape data_shape{}, mask_shape{}, lengths_shape{};

  void measure() {
    padded.assign(1, 0);
    for (const int64_t size : field->dims) padded.push_back(std::max<int64_t>(size, 0));
    int64_t flat = 0;
    for (const View& view : views) {
      padded[0] = plus(padded[0], view.shape[0]);
      for (const int axis : field->variable)
        padded[axis] = std::max(padded[axis], view.shape[axis]);
      if (field->packed) flat = plus(flat, times(view.shape[0], view.shape[1]));
    }
    mask_shape.assign(1, padded[0]);
    for (const int axis : field->variable) {
      mask_shape.push_back(padded[axis] = round_up(field->allowed, padded[axis]));
    }
    lengths_shape.assign(1, padded[0]);
    if (field->variable.size() > 1) lengths_shape.push_back(field->variable.size());
    data_shape.assign(padded.begin() + field->packed, padded.end());
    if (!field->packed) return;
    if (flat > std::numeric_limits<int32_t>::max()) {
      throw std::overflow_error("packed offsets overflow 32 bits");
    }
    data_shape[0] = flat;
  }

  int64_t data_bytes() const { return volume(data_shape, field->itemsize); }
  int64_t mask_bytes() const { return field->mask ? volume(mask_shape) : 0; }
  int64_t lengths_bytes() const { return field->lengths ? volume(lengths_shape, 8) : 0; }
  int64_t offsets_bytes() const { return field->packed ? times(plus(padded[0], 1), 4) : 0; }
  int64_t bytes() const {
    return plus(plus(data_bytes(), mask_bytes()), plus(lengths_bytes(), offsets_bytes()));
  }

  void add_data(Table& table, uint8_t* target) const {
    Shape shape = padded;
    for (const View& view : views) {
      shape[0] = view.shape[0];
      const int64_t* place = field->packed ? view.shape : shape.data();
      target += table.add(view, target, place, field->pad, field->left);
    }
  }

  void add_mask(Table& table, uint8_t* target) const {
    Shape shape = mask_shape, real = mask_shape;
    const int rank = static_cast<int>(shape.size());
    for (const View& view : views) {
      shape[0] = real[0] = view.shape[0];
      for (int k = 1; k < rank; ++k) real[k] = view.shape[field->variable[k - 1]];
      target +=
          table.add({nullptr, real.data(), nullptr, rank, 1}, target, shape.data(), 0, field->left);
    }
  }

  void write_lengths(uint8_t* target) const {
    auto* out = reinterpret_cast<int64_t*>(target);
    for (const View& view : views) {
      for (int64_t row = 0; row < view.shape[0]; ++row) {
        for (const int axis : field->variable) *out++ = view.shape[axis];
      }
    }
  }

  void write_offsets(uint8_t* target) const {
    auto* out = reinterpret_cast<int32_t*>(target);
    *out = 0;
    for (const View& view : views) {
      for (int64_t row = 0; row < view.shape[0]; ++row, ++out) {
        out[1] = out[0] + static_cast<int32_t>(view.shape[1]);
      }
    }
  }

  // The shape of each request's tensor: what split needs to undo the padding.
  py::array shapes() const {
    const int64_t rank = field->rank();
    py::array_t<int64_t> result({static_cast<int64_t>(views.size()), rank});
    int64_t* out = result.mutable_data();
    for (const View& view : views) out = std::copy_n(view.shape, rank, out);
    return result;
  }
};

inline std::vector<Column> gather(const std::vector<Field>& fields, const py::list& requests,
                                  Viewer& viewer, int64_t max_bytes) {
  std::vector<Column> columns;
  for (const Field& field : fields) {
    columns.push_back({&field});
    columns.back().views.reserve(requests.size());
  }
  viewer.reserve(fields.size() * requests.size());
  std::vector<View> views(fields.size());
  size_t index = 0;
  for (const py::handle request : requests) {
    try {
      check_request(fields, request, viewer, views.data());
    } catch (const py::value_error& problem) {
      throw py::value_error("request " + std::to_string(index) + ": " + problem.what());
    }
    for (size_t i = 0; i < fields.size(); ++i) columns[i].views.push_back(views[i]);
    ++index;
  }
  int64_t bytes = 0;
  for (Column& column : columns) {
    column.measure();
    bytes = plus(bytes, column.bytes());
    if (bytes <= max_bytes) continue;
    column.field->refuse("would be padded to " + text(column.padded.data(), column.padded.size()) +
                         ", making " + std::to_string(bytes) + " bytes, expected at most " +
                         std::to_string(max_bytes));
  }
  return columns;
}

// Returns each field's data, mask, lengths and offsets (those it has) in one flat list, and each
// field's shapes.
inline py::tuple collate(const std::vector<Field>& fields, const py::list& requests,
                         int64_t max_bytes) {
  Viewer viewer;
  const std::vector<Column> columns = gather(fields, requests, viewer, max_bytes);
  py::list arrays, shapes;
  const auto allocate = [&](const py::dtype& dtype, const Shape& shape) {
    py::array array = new_array(dtype, shape);
    arrays.append(array);
    return array;
  };
  Table table;
  table.blocks.reserve(2 * requests.size());
  table.axes.reserve(2 * requests.size());
  for (const Column& column : columns) {
    const Field& field = *column.field;
    for (const View& view : column.views) {
      if (!view.on_host()) throw py::type_error("the host kernel cannot read a CUDA tensor");
    }
    py::array data = allocate(field.storage, column.data_shape);
    if (field.kind == 'O') {
      Table pointers;
      column.add_data(pointers, bytes_of(data));
      run(pointers, true);
      adopt_objects(data);
    } else {
      column.add_data(table, bytes_of(data));
    }
    if (field.mask) {
      py::array mask = allocate(py::dtype::of<bool>(), column.mask_shape);
      column.add_mask(table, bytes_of(mask));
    }
    if (field.lengths) {
      py::array lengths = allocate(py::dtype::of<int64_t>(), column.lengths_shape);
      column.write_lengths(bytes_of(lengths));
    }
    if (field.packed) {
      py::array offsets = allocate(py::dtype::of<int32_t>(), {column.padded[0] + 1});
      column.write_offsets(bytes_of(offsets));
    }
    shapes.append(column.shapes());
  }
  run(table);
  return py::make_tuple(arrays, shapes);
}

// Stands in for a config: `(name, type, dims)` for each tensor of the first request. The variable
// axes are those on which the requests differ, or else the first.
inline py::tuple survey(const py::list& requests) {
  const py::object first = requests[0];
  const size_t count = py::len(first);
  py::list found;
  Viewer viewer;
  viewer.reserve(count * (requests.size() + 1));
  for (const py::handle name : first) {
    const View model = viewer.view(lookup(first, name));
    if (model.kind == '?' || model.rank == 0) throw py::type_error("not a tensor with rows");
    Shape dims(model.shape + 1, model.shape + model.rank);
    bool ragged = false;
    for (const py::handle request : requests) {
      py::object value = lookup(request, name);
      if (!value || py::len(request) != count) throw py::type_error("the requests' names differ");
      const View view = viewer.view(std::move(value));
      for (int i = 1; i < std::min(view.rank, model.rank); ++i) {
        if (view.shape[i] == model.shape[i]) continue;
        dims[i - 1] = -1;
        ragged = true;
      }
    }
    if (!ragged && !dims.empty()) dims[0] = -1;
    found.append(
        py::make_tuple(name, type_name(model.kind, model.itemsize), py::tuple(py::cast(dims))));
  }
  return py::tuple(found);
}

}  // namespace tb
