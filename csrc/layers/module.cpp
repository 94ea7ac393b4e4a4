// Python bindings: tritonbatch._layers. The types are in tritonbatch/_layers.pyi.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <map>

#include "cached_attention.hpp"
#include "dense.hpp"
#include "panels.hpp"
#include "winograd.hpp"

namespace py = pybind11;
using namespace pybind11::literals;

namespace {

using Floats = py::array_t<float, 0>;

tb::Heads heads_of(const Floats& array, const Floats& query) {
  constexpr auto kItem = static_cast<py::ssize_t>(sizeof(float));
  if (array.ndim() != 3 || array.shape(0) != query.shape(0) || array.shape(2) != query.shape(2) ||
      array.size() == 0 || query.shape(1) % array.shape(1)) {
    throw py::value_error("expected arrays of [tokens, heads, size] that agree");
  }
  if ((array.strides(2) != kItem && array.shape(2) > 1) || array.strides(0) % kItem ||
      array.strides(1) % kItem) {
    throw py::value_error("expected aligned arrays whose last axis is dense");
  }
  return {const_cast<float*>(array.data()), array.shape(1), array.strides(0) / kItem,
          array.strides(1) / kItem};
}

void attend(const Floats& query, const Floats& key, const Floats& value, const Floats& output,
            std::vector<int64_t> offsets, std::pair<int64_t, int64_t> window, float scale,
            int64_t threads, int64_t lanes) {
  tb::Attention job{heads_of(query, query),
                    heads_of(key, query),
                    heads_of(value, query),
                    heads_of(output, query),
                    query.shape(2),
                    std::move(offsets),
                    0,
                    0,
                    scale};
  const int64_t tokens = query.shape(0);
  if (job.key.heads != job.value.heads || job.output.heads != job.query.heads ||
      !output.writeable()) {
    throw py::value_error("expected values like the keys, and a writable output like the queries");
  }
  if (job.offsets.empty() || job.offsets.front() != 0 || job.offsets.back() != tokens ||
      !std::is_sorted(job.offsets.begin(), job.offsets.end())) {
    throw py::value_error("expected offsets that rise from 0 to the number of tokens");
  }
  job.before = window.first < 0 ? tokens : std::min(window.first, tokens);
  job.after = window.second < 0 ? tokens : std::min(window.second, tokens);
  const py::gil_scoped_release unlocked;
  tb::attend(job, threads, lanes);
}

using Dense = py::array_t<float, py::array::c_style>;

using Indexes = py::array_t<int64_t, py::array::c_style>;

void attend_cached(const Floats& query, const Floats& keys, const Floats& values,
                   const Floats& output, const Indexes& places, const Indexes& spans,
                   const std::optional<Dense>& bias, float scale, int64_t threads) {
  const tb::Heads asking = heads_of(query, query), answers = heads_of(output, query);
  const tb::Heads cached_keys = heads_of(keys, keys), cached_values = heads_of(values, keys);
  const bool agree = asking.heads % cached_keys.heads == 0 && answers.heads == asking.heads &&
                     cached_values.heads == cached_keys.heads && keys.shape(2) == query.shape(2);
  if (!agree || !output.writeable() || places.ndim() != 2 || spans.size() != 3 * query.shape(0) ||
      (bias && (bias->ndim() != 2 || bias->shape(0) != asking.heads))) {
    throw py::value_error("expected queries, a cache, places, spans and a bias that agree");
  }
  const tb::CachedAttention job{asking,
                                cached_keys,
                                cached_values,
                                answers,
                                query.shape(2),
                                query.shape(0),
                                places.data(),
                                places.shape(1),
                                spans.data(),
                                bias ? bias->data() : nullptr,
                                bias ? bias->shape(1) : 0,
                                scale};
  const auto is_outside = [&](int64_t place) { return place < 0 || place >= keys.shape(0); };
  bool is_wrong = std::any_of(job.places, job.places + places.size(), is_outside);
  for (const int64_t* span = job.spans; span < job.spans + spans.size(); span += 3) {
    is_wrong |= span[0] < 0 || span[0] >= places.shape(0) || span[1] < 0 || span[1] >= span[2] ||
                span[2] > job.width || (bias && span[2] - span[1] > job.distances);
  }
  if (is_wrong) throw py::value_error("expected places and spans within the cache");
  const py::gil_scoped_release unlocked;
  tb::attend_cached(job, threads);
}

using tb::DenseTensor;

void multiply_panels(const py::capsule& lent_values, const py::capsule& lent_panels,
                     const std::optional<py::capsule>& lent_bias,
                     const std::optional<py::capsule>& lent_shortcut,
                     const py::capsule& lent_result, const std::string& activation, int64_t groups,
                     int64_t threads, int64_t lanes) {
  const DenseTensor values = lent_values, panels = lent_panels, result = lent_result;
  const std::optional<DenseTensor> bias = lent_bias, shortcut = lent_shortcut;
  const int64_t inputs = panels.axes == 3 ? panels.shape[1] : 0;
  const int64_t outputs = result.axes ? result.shape[result.axes - 1] : 0;
  const char* problem = "expected values, panels, a bias, a shortcut and a result that agree";
  if (!inputs || !outputs || groups < 1 ||
      (panels.shape[2] != tb::kPanelWords && panels.shape[2] != tb::kHalfPanelWords)) {
    throw py::value_error(problem);
  }
  static const std::map<std::string, tb::Activation> activations{{"", tb::Activation::kNone},
                                                                 {"relu", tb::Activation::kRelu},
                                                                 {"gelu", tb::Activation::kGelu}};
  const tb::PanelProduct job{values.data,
                             panels.data,
                             bias ? bias->data : nullptr,
                             shortcut ? shortcut->data : nullptr,
                             result.data,
                             groups,
                             result.size / outputs / groups,
                             inputs,
                             outputs,
                             panels.shape[2],
                             activations.at(activation)};
  if (panels.shape[0] != groups * job.panels_in_group() ||
      values.size != groups * job.rows * inputs || result.size != groups * job.rows * outputs ||
      (bias && bias->size != outputs) || (shortcut && shortcut->size != result.size)) {
    throw py::value_error(problem);
  }
  const py::gil_scoped_release unlocked;
  tb::multiply_panels(job, threads, lanes);
}

tb::Tiling tiling_of(const DenseTensor& images, const DenseTensor& tiles) {
  const int64_t* shape = images.shape;
  if (images.axes != 4 || shape[3] % tb::kChannelsAtOnce) {
    throw py::value_error("expected images of [count, height, width, a multiple of 16 channels]");
  }
  const tb::Tiling job{images.data, tiles.data, shape[0], shape[1], shape[2], shape[3]};
  if (tiles.size != 36 * job.plane()) {
    throw py::value_error("expected 36 values for each tile and channel");
  }
  return job;
}

void to_tiles(const py::capsule& images, const py::capsule& tiles, int64_t threads) {
  const tb::Tiling job = tiling_of(images, tiles);
  const py::gil_scoped_release unlocked;
  job.for_each_tile(threads, tb::to_tile);
}

void from_tiles(const py::capsule& tiles, const py::capsule& images, const py::capsule& bias,
                float floor, int64_t threads) {
  const tb::Tiling job = tiling_of(images, tiles);
  const DenseTensor added = bias;
  if (added.size != job.channels) throw py::value_error("expected a bias for each channel");
  const py::gil_scoped_release unlocked;
  job.for_each_tile(threads,
                    [&](const auto&... tile) { tb::from_tile(tile..., added.data, floor); });
}

}  // namespace

PYBIND11_MODULE(_layers, module) {
  module.def("attend", attend, "query"_a.noconvert(), "key"_a.noconvert(), "value"_a.noconvert(),
             "output"_a.noconvert(), "offsets"_a, "window"_a, "scale"_a, "threads"_a,
             "lanes"_a = tb::kMostLanes);
  module.def("attend_cached", attend_cached, "query"_a.noconvert(), "keys"_a.noconvert(),
             "values"_a.noconvert(), "output"_a.noconvert(), "places"_a, "spans"_a, "bias"_a,
             "scale"_a, "threads"_a);
  module.def("multiply_panels", multiply_panels, "values"_a, "panels"_a, "bias"_a, "shortcut"_a,
             "result"_a, "activation"_a, "groups"_a, "threads"_a, "lanes"_a = tb::kMostLanes);
  module.def("strip_words", tb::strip_words, "lanes"_a);
  module.def("to_tiles", to_tiles, "images"_a, "tiles"_a, "threads"_a);
  module.def("from_tiles", from_tiles, "tiles"_a, "images"_a, "bias"_a, "floor"_a, "threads"_a);
}
