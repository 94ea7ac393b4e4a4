// The two transforms of Winograd's convolution F(4x4, 3x3), as given by Lavin and Gray (2016).
//
// A 3x3 convolution makes a tile of 4x4 outputs from 6x6 inputs. Once those are transformed, that
// takes 36 products for each pair of channels, and not 144. The caller computes these products.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "team.hpp"

// Compiles a function for each instruction set. The loader picks one.
#if defined(__x86_64__)
#define TB_FOR_EACH_WIDTH static __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define TB_FOR_EACH_WIDTH inline
#endif

namespace tb {

// Sixteen neighbouring channels, which fill a cache line.
using Channels = float __attribute__((vector_size(64), aligned(4), may_alias));
constexpr int64_t kChannelsAtOnce = 16;

// Dense images of `[count, height, width, channels]`, and their `[tiles, 36, channels]`.
struct Tiling {
  float *images, *tiles;
  int64_t count, height, width, channels;

  int64_t down() const { return (height + 3) / 4; }
  int64_t across() const { return (width + 3) / 4; }
  int64_t tile_floats() const { return 36 * channels; }

  // The pixel, or null beyond the edge.
  float* pixel(int64_t image, int64_t y, int64_t x) const {
    const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
    return is_inside ? images + ((image * height + y) * width + x) * channels : nullptr;
  }

  // Calls `work(*this, image, top, left, tile)` for every tile.
  template <class Work>
  void for_each_tile(int64_t threads, Work work) const {
    constexpr int64_t kValuesPerThread = 1 << 18;
    const int64_t bands = count * down(), values = count * height * width * channels;
    std::atomic<int64_t> taken{0};
    run_on_team(std::max<int64_t>(std::min(threads, values / kValuesPerThread), 1), [&] {
      for (int64_t band = taken++; band < bands; band = taken++) {
        for (int64_t column = 0; column < across(); ++column) {
          float* tile = tiles + (band * across() + column) * tile_floats();
          work(*this, band / down(), band % down() * 4, column * 4, tile);
        }
      }
    });
  }
};

inline Channels& channels_at(float* place) { return *reinterpret_cast<Channels*>(place); }

// Each of these two works in place, on six values that lie `step` apart.
inline __attribute__((always_inline)) void transform_inputs(Channels* v, int step) {
  const Channels a = v[0], b = v[step], c = v[2 * step], d = v[3 * step], e = v[4 * step];
  const Channels even = e - 4 * c, odd = d - 4 * b, near_even = e - c, near_odd = 2 * (d - b);
  v[0] = 4 * a - 5 * c + e;
  v[step] = even + odd;
  v[2 * step] = even - odd;
  v[3 * step] = near_even + near_odd;
  v[4 * step] = near_even - near_odd;
  v[5 * step] += 4 * b - 5 * d;
}

inline __attribute__((always_inline)) void transform_outputs(Channels* v, int step) {
  const Channels sum = v[step] + v[2 * step], gap = v[step] - v[2 * step];
  const Channels far_sum = v[3 * step] + v[4 * step], far_gap = v[3 * step] - v[4 * step];
  v[0] += sum + far_sum;
  v[step] = gap + 2 * far_gap;
  v[2 * step] = sum + 4 * far_sum;
  v[3 * step] = gap + 8 * far_gap + v[5 * step];
}

// The images count as padded with one pixel of zeros.
TB_FOR_EACH_WIDTH void to_tile(const Tiling& job, int64_t image, int64_t top, int64_t left,
                               float* tile) {
  const int64_t channels = job.channels;
  float* pixels[36];
  for (int i = 0; i < 36; ++i) pixels[i] = job.pixel(image, top + i / 6 - 1, left + i % 6 - 1);
  for (int64_t first = 0; first < channels; first += kChannelsAtOnce) {
    Channels v[36];
    for (int i = 0; i < 36; ++i) v[i] = pixels[i] ? channels_at(pixels[i] + first) : Channels{};
    for (int i = 0; i < 6; ++i) transform_inputs(v + i, 6);
    for (int i = 0; i < 6; ++i) transform_inputs(v + 6 * i, 1);
    for (int i = 0; i < 36; ++i) channels_at(tile + i * channels + first) = v[i];
  }
}

// Also adds the bias, and raises each result to at least `floor`.
TB_FOR_EACH_WIDTH void from_tile(const Tiling& job, int64_t image, int64_t top, int64_t left,
                                 float* tile, const float* bias, float floor) {
  const int64_t channels = job.channels;
  float* pixels[16];
  for (int i = 0; i < 16; ++i) pixels[i] = job.pixel(image, top + i / 4, left + i % 4);
  for (int64_t first = 0; first < channels; first += kChannelsAtOnce) {
    Channels v[36];
    for (int i = 0; i < 36; ++i) v[i] = channels_at(tile + i * channels + first);
    for (int i = 0; i < 6; ++i) transform_outputs(v + i, 6);
    for (int i = 0; i < 4; ++i) transform_outputs(v + 6 * i, 1);
    for (int i = 0; i < 16; ++i) {
      if (!pixels[i]) continue;
#pragma omp simd
      for (int k = 0; k < kChannelsAtOnce; ++k) {
        pixels[i][first + k] = std::max(v[i / 4 * 6 + i % 4][k] + bias[first + k], floor);
      }
    }
  }
}

}  // namespace tb
