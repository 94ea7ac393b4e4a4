// An FP32 matrix product on the host, with the bias, shortcut and activation that follow it.
//
// The weights are laid out beforehand in panels, in the order in which they are read. While one
// panel is multiplied the next is fetched, so a call of few rows hardly waits for memory.
#pragma once

#include "attention.hpp"

namespace tb {

// For each input, a panel holds the weights of 64 outputs.
constexpr int64_t kPanelWords = 64;
// Without AVX-512, too few registers hold sums for that many. A panel then holds four strips of 16
// outputs, one after another, so that each pass reads its weights without gaps.
constexpr int64_t kNarrowStripWords = 16;
// Most language models are trained in BF16, so in FP32 the low half of each weight is zero. A
// half-size panel leaves those zeros out. The low halves of its 16 words belong to the first 16 of
// its 32 outputs, and the high halves to the others. Every product and sum is still in FP32.
constexpr int64_t kHalfPanelWords = 16;

enum class Activation { kNone, kRelu, kGelu };

// Each array but the bias may have a further first axis, for `groups` separate products.
struct PanelProduct {
  const float* values;    // [rows, inputs]
  const float* panels;    // [panels, inputs, words]
  const float* bias;      // [outputs], or null
  const float* shortcut;  // [rows, outputs], or null
  float* result;          // [rows, outputs]
  int64_t groups, rows, inputs, outputs, words;
  Activation activation;

  int64_t panel_outputs() const { return words == kHalfPanelWords ? 2 * words : words; }
  int64_t panels_in_group() const { return (outputs - 1) / panel_outputs() + 1; }
};

// The part of a product that one thread takes at a time. Rows and panels count across the groups.
struct PanelTask {
  int64_t top, rows, first_panel, end_panel;
};

// A tile of `kMostRows` rows by `kAcross` vectors of outputs is summed in registers.
template <int kLanes, int kMostRows, int kAcross, bool kIsHalf>
struct PanelLanes {
  using Floats = typename Lanes<kLanes>::Floats;
  using Bits = typename Lanes<kLanes>::Bits;

  static constexpr int64_t kWords = kIsHalf ? kHalfPanelWords : kPanelWords;
  static constexpr int64_t kOutputs = kIsHalf ? 2 * kWords : kWords;
  static constexpr int64_t kWordsAtOnce = kIsHalf ? kLanes : kAcross * kLanes;
  static constexpr int64_t kStripWords = std::max(kWordsAtOnce, kNarrowStripWords);
  using Tile = float[kMostRows][kOutputs];

  // With each input it also fetches the cache line at `ahead`, which moves on by `stride`.
  template <int kRows>
  static TB_INLINE void multiply_tile(const float* values, int64_t rows, int64_t inputs,
                                      const float* panel, uintptr_t ahead, int64_t stride,
                                      Tile& tile) {
    if constexpr (kRows > 1) {
      if (rows < kRows) {
        return multiply_tile<kRows - 1>(values, rows, inputs, panel, ahead, stride, tile);
      }
    }
    for (int64_t word = 0; word < kWords; word += kWordsAtOnce) {
      const float* words = panel + (word - word % kStripWords) * inputs + word % kStripWords;
      Floats sums[kRows][kAcross] = {};
#pragma GCC unroll 2
      for (int64_t i = 0; i < inputs; ++i, words += kStripWords) {
        __builtin_prefetch(reinterpret_cast<void*>(ahead += stride), 0, 2);
        Floats weights[kAcross];
#pragma GCC unroll 4
        for (int v = 0; v < kAcross; ++v) {
          Bits bits;
          std::memcpy(&bits, words + (kIsHalf ? 0 : v * kLanes), sizeof bits);
          weights[v] = (Floats)(!kIsHalf ? bits : v ? bits & 0xffff0000u : bits << 16);
        }
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
          for (int v = 0; v < kAcross; ++v) sums[r][v] += values[r * inputs + i] * weights[v];
        }
      }
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kAcross; ++v) {
          *reinterpret_cast<Floats*>(tile[r] + word + v * (kIsHalf ? kWords : kLanes)) = sums[r][v];
        }
      }
    }
  }

  // x times the normal distribution's share below x, by formula 7.1.26 of Abramowitz and Stegun.
  static TB_INLINE void gelu(Floats& x) {
    const Floats t = 1.f / (1.f + 0.2316419f * (x < 0.f ? -x : x));
    Floats series = 0.530702715f * t - 0.726576014f, bell = -0.5f * x * x;
    for (const float term : {0.710706871f, -0.142248368f, 0.127414796f}) series = series * t + term;
    Lanes<kLanes>::exponentiate(bell);
    const Floats tail = series * t * bell;
    x *= x < 0.f ? tail : 1.f - tail;
  }

  // Takes a whole panel's sums for one row.
  static TB_INLINE void finish(const float* sums, const float* bias, const float* shortcut,
                               Activation activation, float* result) {
#pragma GCC unroll 4
    for (int64_t n = 0; n < kOutputs; n += kLanes) {
      Floats x{};
      if (shortcut) std::memcpy(&x, shortcut + n, sizeof x);
      x += *reinterpret_cast<const Floats*>(sums + n) + *reinterpret_cast<const Floats*>(bias + n);
      if (activation == Activation::kRelu) x = x < 0.f ? Floats{} : x;
      if (activation == Activation::kGelu) gelu(x);
      std::memcpy(result + n, &x, sizeof x);
    }
  }

  static TB_INLINE void multiply(const PanelProduct& job, const PanelTask& task) {
    const int64_t tiles = (task.rows - 1) / kMostRows + 1, panel_words = job.inputs * kWords;
    const int64_t stride = (4 * kWordsAtOnce - 1) / tiles + 1;  // In bytes.
    alignas(64) Tile tile;
    for (int64_t number = task.first_panel; number < task.end_panel; ++number) {
      const int64_t start = number % job.panels_in_group() * kOutputs;
      const int64_t count = std::min(kOutputs, job.outputs - start);
      alignas(64) float bias[kOutputs] = {}, spare[kOutputs] = {};  // The last may be part empty.
      if (job.bias) std::copy_n(job.bias + start, count, bias);
      const float* panel = job.panels + number * panel_words;
      for (int64_t n = 0, row = task.top; n < tiles; ++n) {
        const int64_t rows = task.top + task.rows * (n + 1) / tiles - row;
        for (int64_t r = row; r < row + rows; ++r) {
          for (int64_t at = r * job.outputs + start, end = at + count; at < end; at += 16) {
            __builtin_prefetch(job.result + at, 1, 2);
            if (job.shortcut) __builtin_prefetch(job.shortcut + at, 0, 2);
          }
        }
        const float* values = job.values + row * job.inputs;
        const auto ahead =
            reinterpret_cast<uintptr_t>(panel + panel_words) + 4 * panel_words * n / tiles;
        multiply_tile<kMostRows>(values, rows, job.inputs, panel, ahead, stride, tile);
        for (int64_t r = 0; r < rows; ++r, ++row) {
          const float* shortcut = job.shortcut ? job.shortcut + row * job.outputs + start : nullptr;
          float* result = job.result + row * job.outputs + start;
          const bool is_whole = count == kOutputs;
          if (shortcut && !is_whole) shortcut = std::copy_n(shortcut, count, spare) - count;
          finish(tile[r], bias, shortcut, job.activation, is_whole ? result : spare);
          if (!is_whole) std::copy_n(spare, count, result);
        }
      }
    }
  }
};

inline void multiply_by_4(const PanelProduct& job, const PanelTask& task) {
  if (job.words == kHalfPanelWords) return PanelLanes<4, 4, 2, true>::multiply(job, task);
  PanelLanes<4, 6, 2, false>::multiply(job, task);
}

#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) inline void multiply_by_8(const PanelProduct& job,
                                                              const PanelTask& task) {
  if (job.words == kHalfPanelWords) return PanelLanes<8, 6, 2, true>::multiply(job, task);
  PanelLanes<8, 6, 2, false>::multiply(job, task);
}

__attribute__((target("avx512f"))) inline void multiply_by_16(const PanelProduct& job,
                                                              const PanelTask& task) {
  if (job.words == kHalfPanelWords) return PanelLanes<16, 10, 2, true>::multiply(job, task);
  PanelLanes<16, 6, 4, false>::multiply(job, task);
}
#endif

inline int64_t strip_words(int64_t lanes) {
  return widest_lanes(lanes) == 16 ? kPanelWords : kNarrowStripWords;
}

inline void multiply_panels(const PanelProduct& job, int64_t threads, int64_t lanes) {
  constexpr int64_t kProductsPerThread = 1 << 20;
  auto* multiply = multiply_by_4;
#if defined(__x86_64__)
  if (widest_lanes(lanes) == 8) multiply = multiply_by_8;
  if (widest_lanes(lanes) == 16) multiply = multiply_by_16;
#endif
  if (!job.rows) return;
  const int64_t panels = job.panels_in_group();
  // A block of rows stays in the cache while the panels pass. Wide ones would push the panel out.
  const int64_t block = job.inputs <= 1024 ? 120 : 1920;
  const int64_t blocks = (job.rows - 1) / block + 1;
  // Reading a weight takes about as long as its products with eight rows.
  const int64_t products = job.groups * (job.rows + 8) * job.inputs * job.outputs;
  threads = std::max<int64_t>(std::min(threads, products / kProductsPerThread), 1);
  const int64_t parts = job.groups * blocks >= 4 * threads ? 1 : std::min(threads, panels);
  const int64_t tasks = job.groups * blocks * parts;
  std::atomic<int64_t> taken{0};
  run_on_team(std::min(threads, tasks), [&] {
    for (int64_t task = taken++; task < tasks; task = taken++) {
      const int64_t group = task / parts / blocks, part = task % parts;
      const int64_t top = task / parts % blocks * block, first = group * panels;
      multiply(job, {group * job.rows + top, std::min(block, job.rows - top),
                     first + panels * part / parts, first + panels * (part + 1) / parts});
    }
  });
}

}  // namespace tb
