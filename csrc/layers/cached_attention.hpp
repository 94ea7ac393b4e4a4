// FP32 attention of single tokens over a key-value cache that lies in blocks, on the host.
//
// A decoding step has one query for each row, so lanes run along a head here, and the keys and
// values are read once, where they lie.
#pragma once

#include "attention.hpp"

namespace tb {

struct CachedAttention {
  Heads query, key, value, output;  // The keys and values are those of the whole cache.
  int64_t size, tokens;
  const int64_t* places;  // For each row and position, its place in the cache.
  int64_t width;          // The positions in one row of `places`.
  const int64_t* spans;   // For each token: its row, and the first and end position that it sees.
  const float* bias;      // For each head and distance, what is added to the score, or null.
  int64_t distances;
  float scale;
};

template <int kLanes>
struct CachedLanes {
  using Floats = typename Lanes<kLanes>::Floats;

  static TB_INLINE float dot(const float* a, const float* b, int64_t size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(kLanes)
    for (int64_t k = 0; k < size; ++k) sum += a[k] * b[k];
    return sum;
  }

  // Turns one head's scores into weights. They are followed by room for a whole last vector.
  static TB_INLINE void softmax(float* scores, int64_t count) {
    float highest = scores[0], total = 0;
#pragma omp simd reduction(max : highest) simdlen(kLanes)
    for (int64_t j = 0; j < count; ++j) highest = scores[j] > highest ? scores[j] : highest;
    for (int64_t j = 0; j < count; j += kLanes) {
      Floats& some = *reinterpret_cast<Floats*>(scores + j);
      some -= highest;
      Lanes<kLanes>::exponentiate(some);
    }
#pragma omp simd reduction(+ : total) simdlen(kLanes)
    for (int64_t j = 0; j < count; ++j) total += scores[j];
    for (int64_t j = 0; j < count; ++j) scores[j] *= 1 / total;
  }

  template <int kSize>  // A size known at compile time, or 0.
  static TB_INLINE void attend_sized(const CachedAttention& job, int64_t token, float* scores) {
    const int64_t* span = job.spans + 3 * token;
    const int64_t* places = job.places + span[0] * job.width + span[1];
    const int64_t count = span[2] - span[1], size = kSize ? kSize : job.size;
    const int64_t stride = (count + kMostLanes - 1) / kMostLanes * kMostLanes;
    const int64_t heads = job.query.heads, group = heads / job.key.heads;
    for (int64_t j = 0; j < count; ++j) {
      for (int64_t shared = 0, head = 0; shared < job.key.heads; ++shared) {
        const float* key = job.key.at(places[j], shared);
        const float* later = job.value.at(places[j], shared);
        for (int64_t k = 0; k < size; k += 16) __builtin_prefetch(later + k, 0, 1);
        for (const int64_t end = head + group; head < end; ++head) {
          scores[head * stride + j] = job.scale * dot(job.query.at(token, head), key, size);
        }
      }
    }
    for (int64_t head = 0; head < heads; ++head) {
      float* weights = scores + head * stride;
      for (int64_t j = 0; job.bias && j < count; ++j) {
        weights[j] += job.bias[head * job.distances + count - 1 - j];
      }
      softmax(weights, count);
      std::fill_n(job.output.at(token, head), size, 0.f);
    }
    for (int64_t j = 0; j < count; ++j) {
      for (int64_t shared = 0, head = 0; shared < job.key.heads; ++shared) {
        const float* value = job.value.at(places[j], shared);
        for (const int64_t end = head + group; head < end; ++head) {
          float* output = job.output.at(token, head);
          const float weight = scores[head * stride + j];
#pragma omp simd simdlen(kLanes)
          for (int64_t k = 0; k < size; ++k) output[k] += weight * value[k];
        }
      }
    }
  }

  static TB_INLINE void attend(const CachedAttention& job, int64_t token, float* scores) {
    if (job.size == 64) return attend_sized<64>(job, token, scores);
    attend_sized<0>(job, token, scores);
  }
};

inline void attend_cached_by_4(const CachedAttention& job, int64_t token, float* scores) {
  CachedLanes<4>::attend(job, token, scores);
}

#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) inline void attend_cached_by_8(const CachedAttention& job,
                                                                   int64_t token, float* scores) {
  CachedLanes<8>::attend(job, token, scores);
}
#endif

inline void attend_cached(const CachedAttention& job, int64_t threads) {
  constexpr int64_t kProductsPerThread = 1 << 20;
  auto* attend_token = attend_cached_by_4;
#if defined(__x86_64__)
  // Memory sets the pace here, so wider vectors than these would gain nothing.
  if (widest_lanes(8) == 8) attend_token = attend_cached_by_8;
#endif
  const int64_t products = job.tokens * job.width * job.query.heads * job.size;
  threads = std::max<int64_t>(std::min({threads, job.tokens, products / kProductsPerThread}), 1);
  const int64_t lines = job.query.heads * (job.width / kMostLanes + 1);
  std::vector<Line> scratch(threads * lines);
  std::atomic<int64_t> started{0}, taken{0};
  run_on_team(threads, [&] {
    auto* mine = reinterpret_cast<float*>(scratch.data() + lines * started++);
    for (int64_t token = taken++; token < job.tokens; token = taken++)
      attend_token(job, token, mine);
  });
}

}  // namespace tb
