// Python bindings: tritonbatch._layers. The types are in tritonbatch/_layers.pyi.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "call.hpp"
#include "dense.hpp"
#include "instruction_sets.hpp"
#include "winograd.hpp"

namespace py = pybind11;
using namespace pybind11::literals;

namespace {

using tb::DenseTensor;
using tb::require;

template <class Number>
using Array = py::array_t<Number, py::array::c_style | py::array::forcecast>;
using Place = std::pair<int32_t, int32_t>;
using Row = std::tuple<int64_t, int64_t, int64_t, std::vector<int64_t>>;
using Product =
    std::tuple<py::capsule, int, int64_t, int64_t, Place, Place, std::optional<Place>, bool>;

const auto kInstructionSets = tb::instruction_sets();

tb::Kernels kernels_named(const std::string& name) {
  for (const auto& [known, kernels] : kInstructionSets) {
    if (known == name) return kernels;
  }
  throw py::value_error("expected an instruction set of this processor, got " + name);
}

tb::Place place_of(Place place) { return {place.first, place.second}; }

std::optional<tb::Place> place_of(std::optional<Place> place) {
  return place ? std::optional(place_of(*place)) : std::nullopt;
}

// It keeps the weights that its products read alive.
struct Program {
  tb::Program program;
  std::vector<py::capsule> weights;
};

Program make_program(const std::string& instruction_set, const Array<float>& constants,
                     std::vector<int64_t> widths) {
  std::vector<float> values(constants.data(), constants.data() + constants.size());
  return {{kernels_named(instruction_set), std::move(values), std::move(widths)}, {}};
}

void add_instructions(Program& self, const Array<int32_t>& table) {
  require(table.ndim() == 2 && table.size() && table.strides(0) == sizeof(tb::Instruction),
          "a row of 11 numbers for each instruction");
  tb::Instructions instructions(table.shape(0));
  std::memcpy(instructions.data(), table.data(), table.nbytes());
  self.program.add(std::move(instructions));
}

void add_products(Program& self, const std::vector<Product>& given) {
  tb::Products products;
  for (const auto& [lent, number, inputs, outputs, values, result, shortcut, relu] : given) {
    const DenseTensor strips = lent;
    const auto format = static_cast<tb::Format>(number);
    require(format >= tb::Format::kFp32 && format <= tb::Format::kInt8, "a known format");
    const int64_t weight_bytes = format == tb::Format::kFp32   ? 4
                                 : format == tb::Format::kInt8 ? 1
                                                               : 2;
    const int64_t strip_bytes = tb::kStripHeaderBytes + inputs * tb::kStrip * weight_bytes;
    require(inputs > 0 && outputs > 0 && (weight_bytes == 4 || inputs % 2 == 0) &&
                4 * strips.size == (outputs + 63) / 64 * 4 * strip_bytes,
            "strips that agree with the inputs, the outputs and the format");
    const tb::Matrix matrix{reinterpret_cast<char*>(strips.data), format, inputs, outputs,
                            strip_bytes};
    products.push_back({matrix, place_of(values), place_of(result), place_of(shortcut), relu});
    self.weights.push_back(lent);
  }
  self.program.add(std::move(products));
}

void add_attention(Program& self, std::tuple<int64_t, int64_t, int64_t> shape, float scale,
                   float softcap, std::tuple<int64_t, int64_t, int64_t> reach, Place query,
                   Place result, std::optional<Place> key, std::optional<Place> value,
                   int64_t layer, int64_t bias) {
  constexpr int64_t kEndless = int64_t{1} << 40;
  const auto limit = [&](int64_t given) {
    return given < 0 ? kEndless : std::min(given, kEndless);
  };
  const auto [heads, key_heads, size] = shape;
  const auto [before, after, chunk] = reach;
  const tb::Attention settings{heads,   key_heads,     size,         scale,
                               softcap, limit(before), limit(after), limit(chunk)};
  self.program.add(tb::AttentionStage{settings, place_of(query), place_of(result), place_of(key),
                                      place_of(value), layer, bias});
}

std::vector<tb::Row> rows_of(std::vector<Row> given) {
  std::vector<tb::Row> rows;
  for (auto& [tokens, first_position, key_count, block_table] : given) {
    rows.push_back({tokens, first_position, key_count, std::move(block_table)});
  }
  return rows;
}

// A bias of `[heads, keys]` is that of the last query, and depends only on the distance.
tb::Bias bias_of(const DenseTensor& bias) {
  require(bias.size && (bias.axes == 2 || (bias.axes == 3 && bias.shape[1] == bias.shape[2])),
          "a bias of [heads, keys] or of [heads, queries, keys]");
  const int64_t heads = bias.shape[0], positions = bias.shape[1];
  if (bias.axes == 2) return {bias.data + positions - 1, heads, positions, -1, positions};
  return {bias.data, heads, positions * positions, positions, positions};
}

void run(const Program& self, int64_t tokens, const std::vector<py::capsule>& tensors,
         std::vector<Row> rows, std::vector<Row> source_rows,
         const std::optional<py::capsule>& lent_cache, const std::vector<py::capsule>& biases,
         int64_t threads, double seconds, const py::function& pause) {
  const auto& widths = self.program.widths;
  tb::Arguments arguments{tokens, {}, rows_of(std::move(rows)), rows_of(std::move(source_rows)),
                          {},     {}};
  require(tensors.size() + tb::kFirstTensor == widths.size(), "a tensor for each of the program's");
  for (const DenseTensor tensor : tensors) {
    const int64_t width = widths[tb::kFirstTensor + arguments.tensors.size()];
    require(tokens >= 0 && tensor.size == tokens * width, "tensors with a row for each token");
    arguments.tensors.push_back(tensor.data);
  }
  if (lent_cache) {
    const DenseTensor cache = *lent_cache;
    require(cache.axes == 4 && cache.shape[1] == 2, "a cache of [layers, 2, blocks, values]");
    arguments.cache = {cache.data, cache.shape[0], cache.shape[2], cache.shape[3]};
  }
  for (const DenseTensor bias : biases) arguments.biases.push_back(bias_of(bias));
  tb::Call call(self.program, std::move(arguments), threads);
  const auto run_some = [&] {
    const py::gil_scoped_release unlocked;
    return call.run(seconds);
  };
  while (!run_some()) pause();
}

tb::Tiling tiling_of(const DenseTensor& images, const DenseTensor& tiles) {
  const int64_t* shape = images.shape;
  if (images.axes != 4 || shape[3] % tb::kChannelsAtOnce) {
    throw py::value_error("expected images of [count, height, width, a multiple of 16 channels]");
  }
  const tb::Tiling job{images.data, tiles.data, shape[0], shape[1], shape[2], shape[3]};
  if (tiles.size != job.tile_floats() * job.count * job.down() * job.across()) {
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
  py::list names;
  for (const auto& each : kInstructionSets) names.append(each.first);
  module.attr("INSTRUCTION_SETS") = py::tuple(names);
  module.attr("HAS_FAST_BF16_DOTS") = tb::has_fast_bf16_dots();
  py::class_<Program>(module, "Program")
      .def(py::init(&make_program), "instruction_set"_a, "constants"_a, "widths"_a)
      .def("add_instructions", add_instructions, "table"_a)
      .def("add_products", add_products, "products"_a)
      .def("add_attention", add_attention, "shape"_a, "scale"_a, "softcap"_a, "reach"_a, "query"_a,
           "result"_a, "key"_a, "value"_a, "layer"_a, "bias"_a)
      .def("run", run, "tokens"_a, "tensors"_a, "rows"_a, "source_rows"_a, "cache"_a, "biases"_a,
           "threads"_a, "seconds"_a, "pause"_a);
  module.def("to_tiles", to_tiles, "images"_a, "tiles"_a, "threads"_a);
  module.def("from_tiles", from_tiles, "tiles"_a, "images"_a, "bias"_a, "floor"_a, "threads"_a);
}
