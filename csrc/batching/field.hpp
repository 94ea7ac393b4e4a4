// What one input must look like and how it is padded, and the checks of a request against that.
#pragma once

#include <optional>

#include "bounds.hpp"

namespace tb {

struct Field {
  py::str name;
  py::dtype storage;  // of the result
  char kind;
  Shape dims;  // without the rows; -1 marks a variable axis
  py::array pad_value;
  bool left, mask, lengths, packed;
  Shape allowed;  // sorted sizes that a variable axis is rounded up to
  std::optional<Bounds> bounds;
  int tie;  // index of an earlier field that must have the same variable sizes, or -1

  int64_t itemsize = 0;
  uint64_t pad = 0;
  std::vector<int> variable{};  // axes, counting the rows as 0

  void prepare() {
    itemsize = storage.itemsize();
    if (pad_value.size() != 1 || pad_value.itemsize() != itemsize || 8 % itemsize != 0) {
      throw py::value_error("the pad value must be one element of the field's type");
    }
    for (int64_t at = 0; at < 8; at += itemsize) {
      std::memcpy(reinterpret_cast<uint8_t*>(&pad) + at, pad_value.data(), itemsize);
    }
    for (size_t i = 0; i < dims.size(); ++i) {
      if (dims[i] < 0) variable.push_back(static_cast<int>(i) + 1);
    }
    if (packed && (variable != std::vector<int>{1} || mask)) {
      throw py::value_error("a packed field has one variable axis, the first, and no mask");
    }
  }

  int rank() const { return static_cast<int>(dims.size()) + 1; }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw py::value_error("input '" + std::string(name) + "' " + problem);
  }

  // This field's tensor in a request, if its type and shape are right.
  View read(Viewer& viewer, py::handle request) const {
    py::object value = lookup(request, name);
    if (!value) refuse("is missing");
    const View view = viewer.view(std::move(value));
    if (view.kind != kind || view.itemsize != itemsize) {
      refuse("is " + type_name(view.kind, view.itemsize) + ", expected " +
             type_name(kind, itemsize));
    }
    bool fits = view.rank == rank();
    for (int i = 1; fits && i < view.rank; ++i) {
      fits = dims[i - 1] < 0 || dims[i - 1] == view.shape[i];
    }
    if (!fits) {
      const std::string rest = text(dims.data(), dims.size()).substr(1);
      refuse("has shape " + text(view.shape, view.rank) + ", expected [rows" +
             (dims.empty() ? "" : ", ") + rest);
    }
    return view;
  }

  void check_values(const View& view) const {
    for (const int axis : variable) {
      if (allowed.empty() || view.shape[axis] <= allowed.back()) continue;
      refuse("has shape " + text(view.shape, view.rank) + ", expected a length of at most " +
             std::to_string(allowed.back()));
    }
    if (!bounds || !view.on_host()) return;
    if (const py::object value = bounds->outlier(view)) {
      refuse(py::str("holds {}, expected values from {} to {}")
                 .format(value, bounds->low, bounds->high));
    }
  }
};

// Checks one request against all fields and leaves its tensors in `views`.
inline void check_request(const std::vector<Field>& fields, py::handle request, Viewer& viewer,
                          View* views) {
  for (size_t i = 0; i < fields.size(); ++i) {
    const Field& field = fields[i];
    const View& view = views[i] = field.read(viewer, request);
    if (view.shape[0] != views[0].shape[0]) {
      field.refuse("has " + std::to_string(view.shape[0]) + " rows, expected " +
                   std::to_string(views[0].shape[0]) + " as in '" + std::string(fields[0].name) +
                   "'");
    }
    for (size_t k = 0; field.tie >= 0 && k < field.variable.size(); ++k) {
      const Field& other = fields.at(field.tie);
      const View& theirs = views[field.tie];
      if (view.shape[field.variable[k]] == theirs.shape[other.variable.at(k)]) continue;
      field.refuse("has shape " + text(view.shape, view.rank) + ", expected the length of '" +
                   std::string(other.name) + "', which has " + text(theirs.shape, theirs.rank));
    }
    field.check_values(view);
  }
}

// For each request, `(rows, variable sizes)`, or a string that says what is wrong with it.
inline py::list inspect(const std::vector<Field>& fields, const py::list& requests) {
  size_t axes = 0;
  for (const Field& field : fields) axes += field.variable.size();
  py::list results;
  Viewer viewer;
  std::vector<View> views(fields.size());
  for (const py::handle request : requests) {
    try {
      check_request(fields, request, viewer, views.data());
    } catch (const py::builtin_exception& problem) {
      results.append(problem.what());
      continue;
    }
    py::tuple size(axes);
    size_t at = 0;
    for (size_t i = 0; i < fields.size(); ++i) {
      for (const int axis : fields[i].variable) {
        size[at++] = views[i].shape[axis];
      }
    }
    results.append(py::make_tuple(views.at(0).shape[0], size));
  }
  return results;
}

}  // namespace tb
