// Builds the list of blocks for one kernel call, with checked size arithmetic.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "block.hpp"

namespace tb {

using Shape = std::vector<int64_t>;

inline int64_t times(int64_t a, int64_t b) {
  int64_t result;
  if (__builtin_mul_overflow(a, b, &result)) throw std::overflow_error("size overflows 64 bits");
  return result;
}

inline int64_t plus(int64_t a, int64_t b) {
  int64_t result;
  if (__builtin_add_overflow(a, b, &result)) throw std::overflow_error("size overflows 64 bits");
  return result;
}

inline bool is_empty(const int64_t* shape, int rank) {
  return std::find(shape, shape + rank, 0) != shape + rank;
}

inline int64_t volume(const int64_t* shape, int rank, int64_t itemsize = 1) {
  if (is_empty(shape, rank)) return 0;
  for (int i = 0; i < rank; ++i) itemsize = times(itemsize, shape[i]);
  return itemsize;
}

inline int64_t volume(const Shape& shape, int64_t itemsize = 1) {
  return volume(shape.data(), static_cast<int>(shape.size()), itemsize);
}

// The smallest allowed size that holds `size`, or `size` itself if there is none.
inline int64_t round_up(const Shape& allowed, int64_t size) {
  const auto found = std::lower_bound(allowed.begin(), allowed.end(), size);
  return found == allowed.end() ? size : *found;
}

struct Source {
  const uint8_t* data;
  const int64_t* shape;
  const int64_t* strides;  // in bytes; null for a dense source
  int rank;
  int64_t itemsize;
};

struct Table {
  std::vector<Block> blocks;
  std::vector<Axis> axes;
  int64_t bytes = 0;

  // Adds a block and returns its size. Neighbouring axes merge wherever the inner one has neither
  // gaps nor padding, so the usual row is a single run of bytes.
  int64_t add(const Source& from, uint8_t* target, const int64_t* padded, uint64_t pad = 0,
              bool left = false) {
    const int64_t size = volume(padded, from.rank, from.itemsize);
    if (size == 0) return 0;
    const size_t first = axes.size();
    Axis inner{0, size, 1};
    if (!is_empty(from.shape, from.rank)) {
      inner = {from.itemsize, from.itemsize, 1};
      int64_t dense = from.itemsize;
      for (int i = from.rank - 1; i >= 0; --i) {
        const int64_t stride = !from.data ? 0 : from.strides ? from.strides[i] : dense;
        const int64_t count = from.shape[i];
        dense *= count;
        if (padded[i] == 1) continue;
        const bool gapless = !from.data || count == 1 || stride == inner.count * inner.stride;
        if (gapless && inner.count == inner.padded) {
          inner = {inner.count * count, inner.padded * padded[i], inner.stride};
        } else {
          axes.push_back(inner);
          inner = {count, padded[i], stride};
        }
      }
    }
    axes.push_back(inner);
    blocks.push_back({from.data, target, size, pad, static_cast<int64_t>(first),
                      static_cast<int32_t>(axes.size() - first), left});
    bytes = plus(bytes, size);
    return size;
  }
};

}  // namespace tb
