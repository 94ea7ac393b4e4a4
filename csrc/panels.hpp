// An FP32 matrix product on the host, for weights that take only 16 bits each.
//
// Most language models are trained in BF16, so in FP32 the low half of each weight is zero. A
// decoding step takes as long as reading the weights, and leaving out those zeros halves that.
// Every product and sum is still in FP32.
#pragma once

#include "attention.hpp"

namespace tb {

// A panel holds the weights of 32 outputs. For each input it has 16 words, whose low halves belong
// to the first 16 of those outputs, and whose high halves to the others.
constexpr int64_t kPanelWords = 16, kPanelOutputs = 32;

struct PanelProduct {
  const float* values;     // [rows, inputs]
  const uint32_t* panels;  // [panels, inputs, 16]
  const float* bias;       // [outputs], or null
  float* result;           // [rows, outputs]
  int64_t rows, inputs, outputs;
};

template <int kLanes, int kMostRows>
struct PanelLanes {
  typedef float Floats __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes), may_alias, aligned(4)));

  template <int kRows>
  static TB_INLINE void multiply_tile(const PanelProduct& job, int64_t row, int64_t rows,
                                      int64_t panel) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return multiply_tile<kRows - 1>(job, row, rows, panel);
    }
    constexpr uintptr_t kAhead = 4096;  // The processor's own prefetching stops at each page.
    const int64_t inputs = job.inputs;
    const float* values = job.values + row * inputs;
    alignas(64) float tile[kRows][kPanelOutputs];
    for (int64_t word = 0; word < kPanelWords; word += kLanes) {
      const uint32_t* words = job.panels + panel * inputs * kPanelWords + word;
      Floats low[kRows] = {}, high[kRows] = {};
      for (int64_t i = 0; i < inputs; ++i, words += kPanelWords) {
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(words) + kAhead));
        const Bits bits = *reinterpret_cast<const Bits*>(words);
        const Floats first = (Floats)(bits << 16), second = (Floats)(bits & 0xffff0000u);
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          low[r] += values[r * inputs + i] * first;
          high[r] += values[r * inputs + i] * second;
        }
      }
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        *reinterpret_cast<Floats*>(tile[r] + word) = low[r];
        *reinterpret_cast<Floats*>(tile[r] + kPanelWords + word) = high[r];
      }
    }
    const int64_t start = panel * kPanelOutputs;
    const int64_t count = std::min(kPanelOutputs, job.outputs - start);
    for (int r = 0; r < kRows; ++r) {
      float* result = job.result + (row + r) * job.outputs + start;
#pragma omp simd
      for (int64_t n = 0; n < count; ++n) result[n] = tile[r][n];
      for (int64_t n = 0; job.bias && n < count; ++n) result[n] += job.bias[start + n];
    }
  }

  static TB_INLINE void multiply(const PanelProduct& job, int64_t first, int64_t end) {
    constexpr int64_t kCachedValues = 1 << 16;  // These stay in the cache while the panels pass.
    const int64_t block = (kCachedValues / job.inputs / kMostRows + 1) * kMostRows;
    for (int64_t top = 0; top < job.rows; top += block) {
      const int64_t rows = std::min(block, job.rows - top), tiles = (rows - 1) / kMostRows + 1;
      for (int64_t panel = first; panel < end; ++panel) {
        for (int64_t tile = 0; tile < tiles; ++tile) {
          const int64_t row = rows * tile / tiles;
          multiply_tile<kMostRows>(job, top + row, rows * (tile + 1) / tiles - row, panel);
        }
      }
    }
  }
};

inline void multiply_by_4(const PanelProduct& job, int64_t first, int64_t end) {
  PanelLanes<4, 4>::multiply(job, first, end);
}

#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) inline void multiply_by_8(const PanelProduct& job,
                                                              int64_t first, int64_t end) {
  PanelLanes<8, 6>::multiply(job, first, end);
}

__attribute__((target("avx512f"))) inline void multiply_by_16(const PanelProduct& job,
                                                              int64_t first, int64_t end) {
  PanelLanes<16, 10>::multiply(job, first, end);
}
#endif

inline void multiply_panels(const PanelProduct& job, int64_t threads, int64_t lanes) {
  constexpr int64_t kProductsPerThread = 1 << 20;
  auto* multiply = multiply_by_4;
#if defined(__x86_64__)
  if (widest_attention(lanes) == attend_by_8) multiply = multiply_by_8;
  if (widest_attention(lanes) == attend_by_16) multiply = multiply_by_16;
#endif
  const int64_t panels = (job.outputs - 1) / kPanelOutputs + 1;
  // Reading a weight takes about as long as its products with eight rows.
  const int64_t products = (job.rows + 8) * job.inputs * job.outputs;
  threads = std::max<int64_t>(std::min({threads, panels, products / kProductsPerThread}), 1);
  std::atomic<int64_t> taken{0};
  run_on_threads(threads, [&] {
    for (int64_t part = taken++; part < threads; part = taken++) {
      multiply(job, panels * part / threads, panels * (part + 1) / threads);
    }
  });
}

}  // namespace tb
