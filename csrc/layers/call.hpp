// One call of a program: its memory, and its stages divided into tasks for the threads.
//
// With many tokens, each thread takes a block of them through all the stages between two
// attentions, and waits for no other. With few, the threads share every stage, so that each weight
// is read once.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>

#include "phases.hpp"
#include "program.hpp"

namespace tb {

// A row's part in an attention. The rows' tokens lie end to end.
struct Row {
  int64_t tokens, first_position, key_count;
  std::vector<int64_t> block_table;
};

struct Cache {
  float* data;
  int64_t layers, blocks, block_floats;  // It is `[layers, 2, blocks, block_floats]`.
};

struct Bias {
  const float* data;
  int64_t heads, head_stride, query_stride, positions;
};

struct Arguments {
  int64_t tokens;
  std::vector<float*> tensors;
  std::vector<Row> rows, source_rows;  // The second are for attention to another sequence.
  std::optional<Cache> cache;          // Without one, the keys are kept for this call only.
  std::vector<Bias> biases;
};

class Call {
 public:
  Call(const Program& program, Arguments arguments, int64_t threads)
      : program_(program), given_(std::move(arguments)), tokens_(given_.tokens) {
    const auto& stages = program.stages;
    threads_ = std::max<int64_t>(threads, 1);
    int64_t work = (tokens_ + kTokensPerWeightRead) * program.weights;
    for (const Stage& stage : stages) {
      if (const auto* attention = std::get_if<AttentionStage>(&stage)) work += prepare(*attention);
    }
    threads_ = std::clamp<int64_t>(work / kWorkPerThread, 1, threads_);
    own_cache_floats_ *= keeps_rows_apart_ ? threads_ : 1;
    shares_stages_ = threads_ > 1 && tokens_ < threads_ * kLeastBlockTokens;
    allocate();
    for (auto first = stages.begin(); tokens_ && first != stages.end();) {
      const auto end = std::find_if(first, stages.end(), [](const Stage& stage) {
        return std::holds_alternative<AttentionStage>(stage);
      });
      if (first == end) {
        plan(std::get<AttentionStage>(*first++));
      } else if (shares_stages_) {
        std::visit([&](const auto& stage) { plan(stage); }, *first++);
      } else {
        plan_blocks(&*first, end - first);
        first = end;
      }
    }
  }

  bool run(double seconds) { return phases_.run(threads_, seconds); }

 private:
  // Reading a weight takes about as long as its products with so many tokens.
  static constexpr int64_t kTokensPerWeightRead = 8;
  static constexpr int64_t kWorkPerThread = 1 << 20;
  static constexpr int64_t kLeastBlockTokens = 48, kMostBlockTokens = 120;
  static constexpr int64_t kTasksPerThread = 2;  // With several, a slow thread delays little.
  static constexpr int64_t kQueriesAtOnce = 48;
  static constexpr int64_t kLine = 16;  // The floats in a line of the processor's cache.

  static int64_t parts_of(int64_t total, int64_t part) { return (total + part - 1) / part; }
  // An odd number of lines keeps neighbouring rows in different sets of the cache.
  static int64_t padded(int64_t floats) { return (parts_of(floats, kLine) | 1) * kLine; }

  static int64_t tokens_at_once(const Attention& settings) {
    return std::max<int64_t>(kQueriesAtOnce * settings.key_heads / settings.heads, 1);
  }

  // Checks that the arguments suit an attention, notes the memory that it needs, and returns its
  // work.
  int64_t prepare(const AttentionStage& stage) {
    const Attention& settings = stage.settings;
    const int64_t block_floats = settings.key_heads * kBlock * settings.size;
    const auto& cache = given_.cache;
    require(
        cache ? stage.layer < cache->layers && block_floats == cache->block_floats : !!stage.key,
        "a cache that suits the attention");
    require(stage.bias < static_cast<int64_t>(given_.biases.size()), "a bias");
    const auto heads_in_rows = static_cast<int64_t>(given_.rows.size()) * settings.key_heads;
    if (!own_cache_floats_)
      keeps_rows_apart_ = !cache && heads_in_rows >= kTasksPerThread * threads_;
    int64_t tokens = 0, work = 0, blocks = 0;
    for (Row& row : stage.key ? given_.rows : given_.source_rows) {
      require(row.tokens > 0 && row.first_position >= 0 &&
                  (stage.key ? row.first_position + row.tokens == row.key_count
                             : row.key_count > 0 && row.first_position == 0 &&
                                   std::min(settings.before, settings.chunk) >= row.tokens),
              "rows whose tokens each see a key");
      auto& table = row.block_table;
      if (cache) {
        const auto is_within = [&](int64_t block) { return block >= 0 && block < cache->blocks; };
        require(static_cast<int64_t>(table.size()) * kBlock >= row.key_count &&
                    std::all_of(table.begin(), table.end(), is_within),
                "blocks within the cache");
      } else {
        require(row.first_position == 0, "whole rows, where there is no cache");
        table.resize(parts_of(row.key_count, kBlock));
        std::iota(table.begin(), table.end(), keeps_rows_apart_ ? 0 : blocks);
        blocks = std::max(blocks, table.back() + 1);
      }
      if (stage.bias >= 0) {
        const Bias& bias = given_.biases[stage.bias];
        require(stage.key && bias.heads == settings.heads && bias.positions >= row.key_count &&
                    (bias.query_stride > 0 || settings.after == 0),
                "a bias for each head and pair of positions");
      }
      const int64_t group = settings.heads / settings.key_heads;
      const int64_t queries = std::min(row.tokens, tokens_at_once(settings)) * group;
      scratch_floats_ =
          std::max(scratch_floats_, queries * (2 * settings.size + row.key_count + 5 * kBlock));
      tokens += row.tokens;
      work += 2 * row.tokens * row.key_count * settings.heads * settings.size;
    }
    require(tokens == tokens_, "rows that hold all the tokens");
    own_cache_floats_ = std::max(own_cache_floats_, 2 * blocks * block_floats);
    return work;
  }

  // Gives each thread its view of the spaces. All memory is taken here, where a failure is
  // reported.
  void allocate() {
    const auto& widths = program_.widths;
    const int64_t local = padded(widths[kLocal]), shared = padded(widths[kShared]);
    const int64_t block = std::min(tokens_, kMostBlockTokens);
    const int64_t scratch = padded(std::max(scratch_floats_, widths[kScratch]));
    const int64_t each = scratch + (shares_stages_ ? 0 : block * local);
    const int64_t common = tokens_ * (shared + (shares_stages_ ? local : 0)) + own_cache_floats_;
    memory_.reset(new Line[(common + threads_ * each) / kLine]);
    float* shared_rows = reinterpret_cast<float*>(memory_.get());
    own_cache_ = shared_rows + common - own_cache_floats_;
    for (int64_t thread = 0; thread < threads_; ++thread) {
      float* own = shared_rows + common + thread * each;
      std::vector<Space> spaces{
          {const_cast<float*>(program_.constants.data()), 0},
          {own, 0},
          {shares_stages_ ? shared_rows + tokens_ * shared : own + scratch, local},
          {shared_rows, shared}};
      for (float* tensor : given_.tensors) spaces.push_back({tensor, widths[spaces.size()]});
      views_.push_back({spaces, spaces});
    }
  }

  // The thread's spaces from a token on. They hold until the thread asks again.
  const Space* spaces_from(int64_t token, int64_t thread) {
    auto& [whole, moved] = views_[thread];
    for (size_t n = shares_stages_ ? kLocal : kShared; n < whole.size(); ++n) {
      moved[n].first_row = whole[n].first_row + token * whole[n].stride;
    }
    return moved.data();
  }

  static float* at(const Space* spaces, Place place) {
    return spaces[place.space].first_row + place.offset;
  }

  int64_t units_of(const Matrix& matrix) const {
    return parts_of(matrix.outputs, kStrip * program_.kernels.strips_at_once);
  }

  // Computes the outputs from `first` to `end`, in units that count across all the products.
  void multiply(const Products& products, const Space* spaces, int64_t rows, int64_t first = 0,
                int64_t end = INT32_MAX) const {
    const int64_t strips = program_.kernels.strips_at_once;
    for (const auto& [matrix, values, result, shortcut, applies_relu] : products) {
      const int64_t units = units_of(matrix);
      if (first < units && end > 0) {
        program_.kernels.multiply(
            {matrix, at(spaces, values), shortcut ? at(spaces, *shortcut) : nullptr,
             at(spaces, result), spaces[values.space].stride, spaces[result.space].stride, rows,
             std::max<int64_t>(first, 0) * strips, std::min(end, units) * strips, applies_relu});
      }
      first -= units, end -= units;
    }
  }

  // The first token and the number of tokens in one of so many equal parts.
  std::pair<int64_t, int64_t> part(int64_t number, int64_t parts) const {
    const int64_t first = tokens_ * number / parts;
    return {first, tokens_ * (number + 1) / parts - first};
  }

  void plan_blocks(const Stage* stages, int64_t count) {
    const int64_t blocks = parts_of(tokens_, threads_ * kMostBlockTokens) * threads_;
    phases_.add(blocks, [=](int64_t block, int64_t thread) {
      const auto [first, rows] = part(block, blocks);
      const Space* spaces = spaces_from(first, thread);
      for (const Stage* stage = stages; stage < stages + count; ++stage) {
        if (const auto* instructions = std::get_if<Instructions>(stage)) {
          program_.kernels.apply(instructions->data(), instructions->size(), spaces, rows);
        } else {
          multiply(std::get<Products>(*stage), spaces, rows);
        }
      }
    });
  }

  void plan(const Instructions& instructions) {
    const int64_t parts = std::min(tokens_, threads_);
    phases_.add(parts, [=, &instructions](int64_t number, int64_t thread) {
      const auto [first, rows] = part(number, parts);
      program_.kernels.apply(instructions.data(), instructions.size(), spaces_from(first, thread),
                             rows);
    });
  }

  void plan(const Products& products) {
    int64_t units = 0;
    for (const Product& each : products) units += units_of(each.matrix);
    const int64_t blocks = parts_of(tokens_, kMostBlockTokens);
    const int64_t across = std::min(units, parts_of(threads_ * kTasksPerThread, blocks));
    phases_.add(blocks * across, [=, &products](int64_t task, int64_t thread) {
      const auto [first, rows] = part(task % blocks, blocks);
      const int64_t column = task / blocks;
      multiply(products, spaces_from(first, thread), rows, units * column / across,
               units * (column + 1) / across);
    });
  }

  // Some tokens of one row, for one head of keys. The first has these places in the call and the
  // row.
  struct Tile {
    const Row* row;
    int64_t token, position, tokens, head;
  };

  void plan(const AttentionStage& stage) {
    const int64_t most = tokens_at_once(stage.settings), key_heads = stage.settings.key_heads;
    const auto& rows = stage.key ? given_.rows : given_.source_rows;
    auto& tasks = attention_tasks_.emplace_back();
    int64_t token = 0;
    for (const Row& row : rows) {
      const int64_t step = keeps_rows_apart_ ? row.tokens : most;
      // Neighbouring tasks read the same keys.
      for (int64_t head = 0; head < key_heads; ++head) {
        for (int64_t done = 0; done < row.tokens; done += step) {
          const int64_t count = std::min(step, row.tokens - done);
          tasks.push_back({&row, token + done, row.first_position + done, count, head});
        }
      }
      token += row.tokens;
    }
    // If each row adds one token, or is one task, then no task reads a key that another writes.
    const bool stores_first =
        stage.key && !keeps_rows_apart_ && tokens_ > static_cast<int64_t>(rows.size());
    if (stores_first) {
      phases_.add(tasks.size(),
                  [&](int64_t task, int64_t thread) { store(stage, tasks[task], thread); });
    }
    phases_.add(tasks.size(), [&, stores_first, most](int64_t task, int64_t thread) {
      if (stage.key && !stores_first) store(stage, tasks[task], thread);
      for (Tile rest = tasks[task]; rest.tokens > 0;) {
        attend(stage, rest, std::min(most, rest.tokens), thread);
        rest.token += most, rest.position += most, rest.tokens -= most;
      }
    });
  }

  std::pair<float*, float*> keys_and_values(const AttentionStage& stage, int64_t thread) const {
    if (const auto& cache = given_.cache) {
      const int64_t half = cache->blocks * cache->block_floats;
      return {cache->data + 2 * stage.layer * half, cache->data + (2 * stage.layer + 1) * half};
    }
    const int64_t size = own_cache_floats_ / (keeps_rows_apart_ ? threads_ : 1);
    float* keys = own_cache_ + (keeps_rows_apart_ ? thread * size : 0);
    return {keys, keys + size / 2};
  }

  void store(const AttentionStage& stage, const Tile& tile, int64_t thread) {
    const auto [keys, values] = keys_and_values(stage, thread);
    const Space* spaces = spaces_from(tile.token, thread);
    const int64_t size = stage.settings.size;
    const int64_t key_stride = spaces[stage.key->space].stride;
    const int64_t value_stride = spaces[stage.value->space].stride;
    const float* key = at(spaces, *stage.key) + tile.head * size;
    const float* value = at(spaces, *stage.value) + tile.head * size;
    for (int64_t n = 0; n < tile.tokens; ++n, key += key_stride, value += value_stride) {
      // One head's values lie far apart, so the processor would not fetch them ahead by itself.
      for (int64_t k = 0; k < size && n + 4 < tile.tokens; k += kLine) {
        __builtin_prefetch(key + 4 * key_stride + k),
            __builtin_prefetch(value + 4 * value_stride + k);
      }
      const int64_t position = tile.position + n, slot = position % kBlock;
      const int64_t block = tile.row->block_table[position / kBlock];
      const int64_t start = (block * stage.settings.key_heads + tile.head) * kBlock * size;
      for (int64_t k = 0; k < size; ++k) keys[start + k * kBlock + slot] = key[k];
      std::copy_n(value, size, values + start + slot * size);
    }
  }

  void attend(const AttentionStage& stage, const Tile& tile, int64_t tokens, int64_t thread) {
    const auto [keys, values] = keys_and_values(stage, thread);
    const Space* spaces = spaces_from(tile.token, thread);
    const Bias bias = stage.bias < 0 ? Bias{} : given_.biases[stage.bias];
    program_.kernels.attend({stage.settings, at(spaces, stage.query), at(spaces, stage.result),
                             spaces[stage.query.space].stride, spaces[stage.result.space].stride,
                             tokens, tile.position, tile.head, keys, values,
                             tile.row->block_table.data(), tile.row->key_count, bias.data,
                             bias.head_stride, bias.query_stride, spaces[kScratch].first_row});
  }

  struct alignas(64) Line {
    float values[kLine];
  };

  const Program& program_;
  Arguments given_;
  const int64_t tokens_;
  int64_t threads_ = 1, scratch_floats_ = 0, own_cache_floats_ = 0;
  bool shares_stages_ = false;
  // With rows enough for all threads, each attends to whole rows, whose keys stay in its core's
  // cache.
  bool keeps_rows_apart_ = false;
  std::unique_ptr<Line[]> memory_;
  float* own_cache_ = nullptr;
  std::vector<std::pair<std::vector<Space>, std::vector<Space>>> views_;
  std::deque<std::vector<Tile>> attention_tasks_;
  Phases phases_;
};

}  // namespace tb
