// Matrix products with packed weights.
//
// Each result is summed input by input, whatever the shape of its tile. A row therefore gets the
// very same bits in any batch, and from any number of threads.
#pragma once

#include <type_traits>

#include "vectors.hpp"

namespace tb {
namespace {

template <Format kFormat, bool kHasDots, int kStrips>
struct Product {
  static constexpr int kAcross = kStrips * kVectorsInStrip, kMostRows = most_rows(kStrips);
  // One step takes one input in FP32, and two in the narrow formats.
  static constexpr int64_t kInputsInStep = kFormat == Format::kFp32 ? 1 : 2;
  static constexpr int64_t kStepBytes = kFormat == Format::kInt8 ? 32 : 64;
  // A few rows read each weight once, and should not push all else out of the shared cache.
  static constexpr int kLocality = kStrips == kNarrowTile ? 2 : 0;
  using Tile = Floats[kMostRows][kAcross];

  // A tile takes one strip from each of a few equal parts of the job. It so reads each part from
  // its start to its end, which lets the weights be fetched ahead across the ends of strips.
  static TB_INLINE int64_t gap_of(const ProductJob& job) {
    return (job.end_strip - job.first_strip) / kStrips;
  }

  // One vector's weights for a step. In BF16, `half` chooses between its two inputs.
  static TB_INLINE Floats load_weights(const char* from, int half) {
    if constexpr (kFormat == Format::kInt8) return (Floats)load_widened(from);
    if constexpr (kFormat != Format::kBf16) return load(from);
    return half ? second_halves(load<Bits>(from)) : first_halves(load<Bits>(from));
  }

  // Adds one row's products for a step to its sums.
  static TB_INLINE void add(Ints (&sums)[kAcross], Bits input, const Floats (&weights)[kAcross]) {
    if constexpr (kHasDots) {
      unrolled<kAcross>(
          [&](int v) TB_INLINED { sums[v] = add_integer_dot(sums[v], input, (Bits)weights[v]); });
    } else {
      // Zen 3 hands instructions to its two schedulers in turn, and each has one multiplier. So two
      // products come first and then their sums, which is a fifth faster than taking turns.
      unrolled<kAcross / 2>([&](int pair) TB_INLINED {
        const int v = 2 * pair;
        const Ints first = integer_dot(input, (Bits)weights[v]);
        const Ints second = integer_dot(input, (Bits)weights[v + 1]);
        sums[v] = add_integers(sums[v], first), sums[v + 1] = add_integers(sums[v + 1], second);
      });
    }
  }

  static TB_INLINE void add(Floats (&sums)[kAcross], Bits input, const Floats (&weights)[kAcross]) {
    unrolled<kAcross>([&](int v) TB_INLINED {
      sums[v] = kFormat == Format::kBf16Only ? add_bf16_dot(sums[v], input, (Bits)weights[v])
                                             : add_product(sums[v], (Floats)input, weights[v]);
    });
  }

  // With each step it fetches a line of each strip at `ahead`, which moves on by `pace` bytes.
  template <int kRows>
  static __attribute__((noinline)) void sum_tile(const ProductJob& job, const float* values,
                                                 const char* weights, uintptr_t ahead, int64_t pace,
                                                 Tile& tile) {
    constexpr int kHalves = kFormat == Format::kBf16 ? 2 : 1;
    constexpr int64_t kVectorBytes = kStepBytes / kVectorsInStrip;
    const int64_t gap_bytes = gap_of(job) * job.matrix.strip_bytes, stride = job.value_stride;
    const char* end = weights + job.matrix.inputs / kInputsInStep * kStepBytes;
    std::conditional_t<kFormat == Format::kInt8, Ints, Floats> sums[kRows][kAcross] = {};
    do {
      unrolled<kStrips>([&](int s) TB_INLINED {
        __builtin_prefetch(reinterpret_cast<void*>(ahead + s * gap_bytes), 0, kLocality);
      });
      unrolled<kHalves>([&](int half) TB_INLINED {
        asm("" : "+r"(weights));  // The pairs are read again, since no register is left for them.
        Floats factors[kAcross];
        unrolled<kAcross>([&](int v) TB_INLINED {
          const char* strip = weights + v / kVectorsInStrip * gap_bytes;
          factors[v] = load_weights(strip + v % kVectorsInStrip * kVectorBytes, half);
        });
        unrolled<kRows>(
            [&](int r) TB_INLINED { add(sums[r], load_spread(values + r * stride), factors); });
        ++values;
      });
      weights += kStepBytes, ahead += pace;
    } while (weights < end);
    unrolled<kRows>([&](int r) TB_INLINED {
      unrolled<kAcross>([&](int v) TB_INLINED {
        tile[r][v] = __builtin_convertvector(sums[r][v], Floats);
        // A token's scale follows its integers.
        if constexpr (kFormat == Format::kInt8) tile[r][v] *= values[r * stride];
      });
    });
  }

  static TB_INLINE void finish(const ProductJob& job, int64_t top, int64_t rows, int64_t strip,
                               const Tile& tile) {
    unrolled<kAcross>([&](int v) TB_INLINED {
      const int64_t column =
          (strip + v / kVectorsInStrip * gap_of(job)) * kStrip + v % kVectorsInStrip * kLanes;
      const int64_t count = job.matrix.outputs - column;
      const char* header = job.matrix.strips + column / kStrip * job.matrix.strip_bytes;
      const float* biases = reinterpret_cast<const float*>(header) + column % kStrip;
      const Floats bias = load(biases), scale = load(biases + kStrip);
      for (int64_t r = 0; r < rows && count > 0; ++r) {
        const int64_t place = (top + r) * job.result_stride + column;
        Floats x = tile[r][v] * scale + bias;
        if constexpr (kFormat == Format::kInt8) {
          const float* values = job.values + (top + r) * job.value_stride;
          x += load(biases + 2 * kStrip) * values[job.matrix.inputs / 2 + 1];
        }
        if (job.shortcut) x += load_some(job.shortcut + place, count);
        if (job.applies_relu) x = x < 0.f ? Floats{} : x;
        store_some(job.result + place, x, count);
      }
    });
  }

  static void multiply(const ProductJob& job) {
    constexpr int64_t kLeadBytes = 1024;
    const int64_t tiles = (job.rows - 1) / kMostRows + 1, strip_bytes = job.matrix.strip_bytes;
    const int64_t pace = (kStepBytes - 1) / tiles + 1;
    const int64_t short_tile = job.rows / tiles, long_tiles = job.rows % tiles;
    Tile tile;
    for (int64_t strip = job.first_strip; strip < job.first_strip + gap_of(job); ++strip) {
      const char* weights = job.matrix.strips + strip * strip_bytes + kStripHeaderBytes;
      // Several tiles each fetch a part of the next strips. A lone tile fetches just ahead of
      // itself.
      uintptr_t ahead = reinterpret_cast<uintptr_t>(weights);
      ahead += tiles == 1 ? kLeadBytes : strip_bytes;
      for (int64_t n = 0, top = 0; n < tiles; ++n) {
        const int64_t rows = short_tile + (n < long_tiles);
        for (int64_t r = top; r < top + rows; ++r) {
          unrolled<kStrips>([&](int s) TB_INLINED {
            const int64_t place = r * job.result_stride + (strip + s * gap_of(job)) * kStrip;
            __builtin_prefetch(job.result + place, 1, 2);
            if (job.shortcut) __builtin_prefetch(job.shortcut + place, 0, 2);
          });
        }
        with_constant<kMostRows>(rows, [&](auto count) {
          sum_tile<count.value>(job, job.values + top * job.value_stride, weights, ahead, pace,
                                tile);
        });
        finish(job, top, rows, strip, tile);
        top += rows, ahead += pace * (job.matrix.inputs / kInputsInStep);
      }
    }
  }
};

template <Format kFormat, bool kHasDots = false>
void multiply_in(const ProductJob& job) {
  if (job.rows <= most_rows(kWideTile)) return Product<kFormat, kHasDots, kWideTile>::multiply(job);
  Product<kFormat, kHasDots, kNarrowTile>::multiply(job);
}

template <bool kHasDots>
void multiply(const ProductJob& job) {
  switch (job.matrix.format) {
    case Format::kFp32:
      return multiply_in<Format::kFp32>(job);
    case Format::kBf16:
      return multiply_in<Format::kBf16>(job);
    case Format::kBf16Only:
      return multiply_in<Format::kBf16Only>(job);
    case Format::kInt8:
      return multiply_in<Format::kInt8, kHasDots>(job);
  }
}

}  // namespace
}  // namespace tb
