// Python bindings: tritonbatch._kernel. The types are in tritonbatch/_kernel.pyi.
#include <pybind11/stl.h>

#include "cuda/device_kernel.hpp"
#include "cuts.hpp"
#include "exchange.hpp"
#include "objects.hpp"
#include "split.hpp"
#include "stage.hpp"

namespace tb {
namespace {

using namespace pybind11::literals;

struct Fields {
  std::vector<Field> all;
};

void add_field(Fields& fields, py::str name, char kind, Shape dims, py::array pad, bool left,
               bool mask, bool lengths, bool packed, Shape allowed,
               std::optional<std::pair<py::object, py::object>> bounds, int tie) {
  if (tie >= static_cast<int>(fields.all.size())) throw py::value_error("tie to a later field");
  if ((kind == 'O') != (pad.dtype().kind() == 'O')) throw py::value_error("pad of another kind");
  Field field{name, pad.dtype(), kind, dims, pad, left, mask, lengths, packed, allowed, {}, tie};
  if (bounds) field.bounds = Bounds{bounds->first, bounds->second};
  field.prepare();
  fields.all.push_back(std::move(field));
}

// The rows and variable sizes of a list of objects with `count` and `size` attributes.
struct Items {
  Shape sizes;
  std::vector<Item> all;

  Items(const Cutter& cutter, const py::list& objects) : sizes(objects.size() * cutter.axes()) {
    static const py::handle kCount = PyUnicode_InternFromString("count");
    static const py::handle kSize = PyUnicode_InternFromString("size");
    all.reserve(objects.size());
    int64_t* next = sizes.data();
    for (const py::handle object : objects) {
      const py::tuple size = object.attr(kSize);
      all.push_back({object.attr(kCount).cast<int64_t>(), next});
      if (size.size() != cutter.axes() || all.back().rows < 1) throw py::value_error("bad item");
      for (const py::handle length : size) *next++ = length.cast<int64_t>();
    }
  }
};

void simulate(uintptr_t blocks, int64_t count, uintptr_t axes, int64_t largest_bytes) {
  const Grid grid = grid_for(count, largest_bytes);
  for (int64_t row = 0; row < grid.rows; ++row) {
    for (int64_t thread = 0; thread < grid.groups * kThreadsPerGroup; ++thread) {
      pad_thread(reinterpret_cast<const Block*>(blocks), count, reinterpret_cast<const Axis*>(axes),
                 grid, row, thread);
    }
  }
}

void bind_tensors(py::module_& module) {
  py::class_<Fields>(module, "Fields")
      .def(py::init<>())
      .def("add", add_field, "name"_a, "kind"_a, "dims"_a, "pad"_a, "left"_a, "mask"_a, "lengths"_a,
           "packed"_a, "allowed"_a, "bounds"_a, "tie"_a)
      .def(
          "inspect",
          [](const Fields& self, const py::list& requests) { return inspect(self.all, requests); },
          "requests"_a)
      .def(
          "collate",
          [](const Fields& self, const py::list& requests, int64_t max_bytes) {
            return collate(self.all, requests, max_bytes);
          },
          "requests"_a, "max_bytes"_a);
  py::class_<Stage>(module, "Stage")
      .def(py::init([](const Fields& fields, const py::list& requests, int64_t max_bytes,
                       int32_t device_type, int64_t least_saving) {
             return new Stage(fields.all, requests, max_bytes, device_type, least_saving);
           }),
           "fields"_a, "requests"_a, "max_bytes"_a, "device_type"_a, "least_saving"_a,
           py::keep_alive<1, 2>())
      .def_readonly("sent_bytes", &Stage::sent_bytes)
      .def_readonly("total_bytes", &Stage::total_bytes)
      .def("tensors", &Stage::tensors)
      .def("shapes", &Stage::shapes)
      .def("write", &Stage::write, "buffer"_a.noconvert(), "address"_a);
  module.def("survey", survey, "requests"_a);
  module.def("split", split, "array"_a, "shapes"_a, "left"_a, "flat"_a, "wanted"_a, "borrow"_a);
  module.def("split_rows", split_rows, "array"_a, "sent"_a, "wanted"_a, "borrow"_a);
  module.def("simulate", simulate, "blocks"_a, "count"_a, "axes"_a, "largest_bytes"_a);
  module.def("set_threads", [](int64_t threads) { copy_threads = threads; }, "threads"_a);
}

void bind_values(py::module_& module) {
  module.def("from_dlpack", from_dlpack, "capsule"_a, "bfloat16"_a);
  module.def("to_dlpack", to_dlpack, "array"_a);
  module.def("drop_strides", drop_strides, "capsule"_a);
  module.def("to_bytes", to_bytes, "objects"_a);
  module.def(
      "copy_value", [](py::handle value, py::handle other) { return Copier(other).copy(value); },
      "value"_a, "copy_other"_a);
  module.def("serialise", serialise, "value"_a);
  module.def("measure_json", measure_json, "text"_a);
}

void bind_planning(py::module_& module) {
  py::class_<Cutter>(module, "Cutter")
      .def(py::init([](const std::vector<std::tuple<double, int, double, bool, bool>>& inputs,
                       double rows, double elements, double bytes, Shape allowed_rows,
                       Shape allowed_lengths) {
             std::vector<Extent> extents;
             for (const auto& [fixed, axes, size, packed, limited] : inputs) {
               extents.push_back({fixed, axes, size, packed, limited});
             }
             return Cutter(extents, {rows, elements, bytes, allowed_rows, allowed_lengths});
           }),
           "inputs"_a, "rows"_a, "elements"_a, "bytes"_a, "allowed_rows"_a, "allowed_lengths"_a)
      .def(
          "load",
          [](const Cutter& self, const py::list& items) {
            const Load load = self.load(Items(self, items).all);
            return py::make_tuple(load.rows, load.elements, load.real, load.share(self.limits()),
                                  load.within(self.limits()));
          },
          "items"_a)
      .def(
          "cut",
          [](const Cutter& self, const py::list& items, const std::array<double, 5>& terms,
             double most_elements, double most_seconds) {
            const Cost cost{terms[0], terms[1], terms[2], terms[3], terms[4] != 0};
            return self.cut(Items(self, items).all, cost, most_elements, most_seconds);
          },
          "items"_a, "cost"_a, "most_elements"_a, "most_seconds"_a);
}

}  // namespace
}  // namespace tb

PYBIND11_MODULE(_kernel, module) {
  tb::bind_tensors(module);
  tb::bind_values(module);
  tb::bind_planning(module);
}
