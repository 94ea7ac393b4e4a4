// FP32 self-attention within each of the rows that are laid end to end, on the host.
//
// torch's own kernel takes a call for each distinct length, and on short rows spends most of it on
// overhead. Here each lane of a vector holds one query. The softmax then needs no sum across lanes,
// and both matrix products are the same loop.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "team.hpp"

namespace tb {

// A tensor of `[tokens, heads, size]` whose last axis is dense. Strides count floats.
struct Heads {
  float* data;
  int64_t heads, token_stride, head_stride;

  float* at(int64_t token, int64_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

struct Attention {
  Heads query, key, value, output;
  int64_t size;                  // Of one head.
  std::vector<int64_t> offsets;  // Where each row starts, followed by the number of tokens.
  int64_t before, after;         // How many tokens on each side of itself a token sees.
  float scale;
};

// Everything below is inlined into one function for each instruction set, and compiled for it.
#define TB_INLINE inline __attribute__((always_inline))

template <class Number, int kLanes>
struct Vector {
  typedef Number Type __attribute__((vector_size(sizeof(Number) * kLanes), may_alias));
};

template <int kLanes>
struct Lanes {
  using Floats = typename Vector<float, kLanes>::Type;
  using Bits = typename Vector<uint32_t, kLanes>::Type;

  // e to the power of x, for x up to 0. Below -60 it gives 0, which keeps denormals out.
  static TB_INLINE void exponentiate(Floats& x) {
    constexpr float kRounder = 12582912.f;  // Adding it leaves the nearest integer in the low bits.
    const Floats rounded = x * 1.44269504f + kRounder, whole = rounded - kRounder;
    const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats series = rest * (1.f / 5040) + 1.f / 720;
    for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
      series = series * rest + term;
    }
    const Floats power_of_two = (Floats)(((Bits)rounded + 127) << 23);
    x = x < -60.f ? Floats{} : series * power_of_two;
  }

  // result[r] = the sum over i of scalars[r * row_step + i * inner_step] * vectors[i].
  template <int kRows, int kWidth>
  static TB_INLINE void multiply_rows(const float* scalars, int64_t row_step, int64_t inner_step,
                                      const Floats* vectors, int64_t inner, Floats* result) {
    Floats sums[kRows][kWidth] = {};
    for (int64_t i = 0; i < inner; ++i) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const float scalar = scalars[r * row_step + i * inner_step];
#pragma GCC unroll 2
        for (int w = 0; w < kWidth; ++w) sums[r][w] += scalar * vectors[i * kWidth + w];
      }
    }
#pragma GCC unroll 16
    for (int at = 0; at < kRows * kWidth; ++at) result[at] = sums[at / kWidth][at % kWidth];
  }

  template <int kWidth>
  static TB_INLINE void multiply(const float* scalars, int64_t row_step, int64_t inner_step,
                                 int64_t rows, const Floats* vectors, int64_t inner,
                                 Floats* result) {
    constexpr int kRows = 8 / kWidth;  // Eight sums at once hide the latency of each.
    int64_t row = 0;
    for (; row + kRows <= rows; row += kRows) {
      multiply_rows<kRows, kWidth>(scalars + row * row_step, row_step, inner_step, vectors, inner,
                                   result + row * kWidth);
    }
    for (; row < rows; ++row) {
      multiply_rows<1, kWidth>(scalars + row * row_step, row_step, inner_step, vectors, inner,
                               result + row * kWidth);
    }
  }

  // One head of one row, with dense copies of its keys and values.
  struct Head {
    int64_t number, start, length;
    float *keys, *values, *tile, *scores;
  };

  // Answers the `kWidth * kLanes` queries from `first` on, or as many as the row has left.
  template <int kWidth>
  static TB_INLINE void attend_tile(const Attention& job, const Head& head, int64_t first) {
    constexpr int64_t kQueries = kWidth * kLanes;
    const int64_t size = job.size, count = std::min(kQueries, head.length - first);
    const int64_t begin = std::max<int64_t>(first - job.before, 0);
    const int64_t seen = std::min(first + count + job.after, head.length) - begin;
    auto* tile = reinterpret_cast<Floats*>(head.tile);
    auto* scores = reinterpret_cast<Floats*>(head.scores);

    if (count < kQueries) std::fill_n(head.tile, size * kQueries, 0.f);
    for (int64_t q = 0; q < count; ++q) {
      const float* query = job.query.at(head.start + first + q, head.number);
      for (int64_t k = 0; k < size; ++k) head.tile[k * kQueries + q] = query[k];
    }
    multiply<kWidth>(head.keys + begin * size, size, 1, seen, tile, size, scores);

    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    const bool has_window = std::min(job.before, job.after) < head.length - 1;
    Floats totals[kWidth] = {};
    for (int w = 0; w < kWidth; ++w) {
      Floats highest = Floats{} + kHidden, place = {};
      for (int lane = 0; lane < kLanes; ++lane) place[lane] = first + w * kLanes + lane - begin;
      for (int64_t j = 0; j < seen; ++j) {
        Floats& score = scores[j * kWidth + w];
        score *= job.scale;
        if (has_window) {
          score = place > static_cast<float>(j + job.before) ? Floats{} + kHidden : score;
          score = place < static_cast<float>(j - job.after) ? Floats{} + kHidden : score;
        }
        highest = score > highest ? score : highest;
      }
      for (int64_t j = 0; j < seen; ++j) {
        Floats& score = scores[j * kWidth + w];
        score -= highest;
        exponentiate(score);
        totals[w] += score;
      }
      totals[w] = 1.f / totals[w];
    }

    multiply<kWidth>(head.values + begin * size, 1, size, size, scores, seen, tile);
    for (int64_t at = 0; at < size * kWidth; ++at) tile[at] *= totals[at % kWidth];
    for (int64_t q = 0; q < count; ++q) {
      float* output = job.output.at(head.start + first + q, head.number);
      for (int64_t k = 0; k < size; ++k) output[k] = head.tile[k * kQueries + q];
    }
  }

  static TB_INLINE void attend(const Attention& job, int64_t row, int64_t number, float* scratch) {
    const int64_t start = job.offsets[row], length = job.offsets[row + 1] - start, size = job.size;
    float* scores = scratch + size * 2 * kLanes;
    float* keys = scores + length * 2 * kLanes;
    const Head head{number, start, length, keys, keys + length * size, scratch, scores};
    const int64_t shared = number / (job.query.heads / job.key.heads);  // Grouped-query attention.
    for (int64_t j = 0; j < length; ++j) {
      // A head's values lie far apart, so the processor would not fetch the next head's by itself.
      for (const Heads* each : {&job.query, &job.key, &job.value, &job.output}) {
        const float* next = each->at(start + j, std::min(number + 1, each->heads - 1));
        for (int64_t k = 0; k < size; k += 16) __builtin_prefetch(next + k, 0, 2);
      }
      std::memcpy(head.keys + j * size, job.key.at(start + j, shared), size * sizeof(float));
      std::memcpy(head.values + j * size, job.value.at(start + j, shared), size * sizeof(float));
    }
    for (int64_t first = 0; first < length; first += 2 * kLanes) {
      if (length - first > kLanes) {
        attend_tile<2>(job, head, first);
      } else {
        attend_tile<1>(job, head, first);
      }
    }
  }
};

constexpr int64_t kMostLanes = 16;

struct alignas(64) Line {
  float values[kMostLanes];
};

inline void attend_by_4(const Attention& job, int64_t row, int64_t head, float* scratch) {
  Lanes<4>::attend(job, row, head, scratch);
}

#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) inline void attend_by_8(const Attention& job, int64_t row,
                                                            int64_t head, float* scratch) {
  Lanes<8>::attend(job, row, head, scratch);
}

__attribute__((target("avx512f"))) inline void attend_by_16(const Attention& job, int64_t row,
                                                            int64_t head, float* scratch) {
  Lanes<16>::attend(job, row, head, scratch);
}
#endif

// The floats in the widest vector that this processor has, within `lanes`.
inline int64_t widest_lanes([[maybe_unused]] int64_t lanes) {
#if defined(__x86_64__)
  if (lanes >= 16 && __builtin_cpu_supports("avx512f")) return 16;
  if (lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
  return 4;
}

inline void attend(const Attention& job, int64_t threads, [[maybe_unused]] int64_t lanes) {
  constexpr int64_t kProductsPerThread = 4 << 20;  // A few hundred microseconds of work.
  const auto rows = static_cast<int64_t>(job.offsets.size()) - 1;
  const int64_t tasks = rows * job.query.heads;
  int64_t longest = 0, products = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t length = job.offsets[row + 1] - job.offsets[row];
    longest = std::max(longest, length);
    products += length * length * job.size * job.query.heads;
  }
  threads = std::max<int64_t>(std::min({threads, tasks, products / kProductsPerThread}), 1);

  // The scratch memory is taken here, where a failure can be reported. Each share is aligned.
  const int64_t lines = 2 * (job.size + longest) + 2 * longest * job.size / kMostLanes + 1;
  std::vector<Line> scratch(threads * lines);
  auto* attend_head = attend_by_4;
#if defined(__x86_64__)
  if (widest_lanes(lanes) == 8) attend_head = attend_by_8;
  if (widest_lanes(lanes) == 16) attend_head = attend_by_16;
#endif
  std::atomic<int64_t> started{0}, taken{0};
  run_on_team(threads, [&] {
    auto* mine = reinterpret_cast<float*>(scratch.data() + lines * started++);
    for (int64_t task = taken++; task < tasks; task = taken++) {
      attend_head(job, task / job.query.heads, task % job.query.heads, mine);
    }
  });
}

}  // namespace tb
