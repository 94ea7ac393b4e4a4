// Attention over a key-value cache that lies in blocks.
//
// The queries of a job are its tokens times the heads of a group, and they share each read of the
// cache. A hidden key gets a weight of exactly zero, so a query's result does not depend on which
// tokens share its job.
#pragma once

#include "vectors.hpp"

namespace tb {
namespace {

template <int kRows, int kStrips>
struct SumTile {
  static constexpr int kAcross = kStrips * kVectorsInStrip;
  Floats sums[kRows][kAcross] = {};

  // For `count` steps, adds each row's scalar times each strip's 16 values. It also fetches the
  // lines that lie `lead` floats further on.
  TB_INLINE void add(const float* scalars, int64_t row_stride, const float* const* strips,
                     const int64_t* leads, int64_t step, int64_t count) {
#pragma GCC unroll 2
    for (int64_t n = 0; n < count; ++n) {
      Floats factors[kAcross];
      unrolled<kAcross>([&](int v) TB_INLINED {
        const float* line = strips[v / kVectorsInStrip] + n * step;
        if (kRows < 6 && v % kVectorsInStrip == 0) {
          __builtin_prefetch(line + leads[v / kVectorsInStrip], 0, 2);
        }
        factors[v] = load(line + v % kVectorsInStrip * kLanes);
      });
      unrolled<kRows>([&](int r) TB_INLINED {
        const Floats scalar = spread(scalars[r * row_stride + n]);
        unrolled<kAcross>(
            [&](int v) TB_INLINED { sums[r][v] = add_product(sums[r][v], scalar, factors[v]); });
      });
    }
  }

  TB_INLINE void read(const float* from, int64_t stride) {
    unrolled<kRows>([&](int r) TB_INLINED {
      unrolled<kAcross>([&](int v)
                            TB_INLINED { sums[r][v] = load(from + r * stride + v * kLanes); });
    });
  }

  TB_INLINE void write(float* to, int64_t stride) const {
    unrolled<kRows>([&](int r) TB_INLINED {
      unrolled<kAcross>([&](int v) TB_INLINED { store(to + r * stride + v * kLanes, sums[r][v]); });
    });
  }
};

class Attending {
 public:
  explicit Attending(const AttentionJob& job)
      : job_(job),
        size_(job.settings.size),
        group_(job.settings.heads / job.settings.key_heads),
        count_(job.tokens * group_),
        first_(first_seen(job.first_position)),
        end_(end_seen(job.first_position + job.tokens - 1)),
        first_block_(first_ / kBlock),
        end_block_((end_ - 1) / kBlock + 1),
        // An odd number of lines keeps the queries' scores in different sets of the cache.
        stride_(((end_block_ - first_block_ + 3) | 1) * kBlock),
        scores_(job.scratch),
        queries_(scores_ + count_ * stride_),
        mixed_(queries_ + count_ * size_) {}

  void run() {
    for_each_query([&](int64_t q, int64_t token, int64_t head) {
      const float* query = job_.query + token * job_.query_stride + head * size_;
      __builtin_prefetch(query + 4 * job_.query_stride),
          __builtin_prefetch(query + 4 * job_.query_stride + 16);
      copy_scaled(query, job_.settings.scale, queries_ + q * size_);
    });
    const bool is_wide = count_ <= most_rows(kWideTile);
    is_wide ? score<kWideTile>() : score<kNarrowTile>();
    float* reciprocals = queries_;  // The queries are of no more use.
    for_each_query([&](int64_t q, int64_t token, int64_t head) {
      reciprocals[q] = 1 / weigh(scores_ + q * stride_, job_.first_position + token, head);
    });

    std::memset(mixed_, 0, count_ * size_ * sizeof(float));
    constexpr int64_t kBlocksInCache = 6;
    for (int64_t block = first_block_; block < end_block_; block += kBlocksInCache) {
      const int64_t end = least(block + kBlocksInCache, end_block_);
      int64_t column = is_wide ? mix<kWideTile>(block, end, 0) : mix<kNarrowTile>(block, end, 0);
      if constexpr (kNarrowTile > 2) column = mix<2>(block, end, column);
      mix_last_columns(block, end, mix<1>(block, end, column));
    }
    for_each_query([&](int64_t q, int64_t token, int64_t head) {
      float* result = job_.result + token * job_.result_stride + head * size_;
      copy_scaled(mixed_ + q * size_, reciprocals[q], result);
    });
  }

 private:
  template <class Work>
  TB_INLINE void for_each_query(Work work) const {
    for (int64_t token = 0, q = 0; token < job_.tokens; ++token) {
      for (int64_t n = 0; n < group_; ++n) work(q++, token, job_.key_head * group_ + n);
    }
  }

  TB_INLINE void copy_scaled(const float* from, float factor, float* to) const {
    for (int64_t k = 0; k < size_; k += kLanes) {
      store_some(to + k, load_some(from + k, size_ - k) * factor, size_ - k);
    }
  }

  int64_t first_seen(int64_t position) const {
    const int64_t chunk = job_.settings.chunk;
    return most(position - job_.settings.before,
                position < chunk ? 0 : position - position % chunk);
  }

  int64_t end_seen(int64_t position) const {
    return least(position + job_.settings.after + 1, job_.key_count);
  }

  // Where a block starts in the keys or the values. Beyond the last block, it gives the last.
  int64_t place_of(int64_t block) const {
    const int64_t number = job_.block_table[least(block, end_block_ - 1)];
    return (number * job_.settings.key_heads + job_.key_head) * kBlock * size_;
  }

  template <int kStrips, class Work>
  TB_INLINE void for_each_tile(Work work) const {
    for (int64_t top = 0; top < count_; top += most_rows(kStrips)) {
      with_constant<most_rows(kStrips)>(count_ - top, [&](auto rows) {
        SumTile<rows.value, kStrips> tile;
        work(tile, top);
      });
    }
  }

  template <int kStrips>
  void score() {
    for (int64_t block = first_block_; block < end_block_; block += kStrips) {
      const float* keys[kStrips];
      int64_t leads[kStrips];
      for (int s = 0; s < kStrips; ++s) {
        keys[s] = job_.keys + place_of(block + s);
        leads[s] = place_of(block + s + kStrips) - place_of(block + s);
      }
      for_each_tile<kStrips>([&](auto& tile, int64_t top) {
        tile.add(queries_ + top * size_, size_, keys, leads, kBlock, size_);
        tile.write(scores_ + top * stride_ + (block - first_block_) * kBlock, stride_);
      });
    }
  }

  // Turns a query's scores into weights, and returns their sum.
  float weigh(float* scores, int64_t position, int64_t head) const {
    const int64_t origin = first_block_ * kBlock;
    const int64_t first = first_seen(position) - origin, end = end_seen(position) - origin;
    const int64_t width = (end_block_ - first_block_) * kBlock;
    if (const float cap = job_.settings.softcap) {
      for (int64_t n = 0; n < width; n += kLanes) {
        store(scores + n, cap * (2.f * sigmoid(load(scores + n) * (2 / cap)) - 1.f));
      }
    }
    if (job_.bias) {
      const int64_t start =
          head * job_.bias_head_stride + position * job_.bias_query_stride + origin;
      for (int64_t n = first; n < end; ++n) scores[n] += job_.bias[start + n];
    }
    // A place that was never written, or that another row once used, is overwritten here.
    Floats highest = spread(-kInfinity), total{};
    Ints lanes;
    for (int n = 0; n < kLanes; ++n) lanes[n] = n;
    for (int64_t n = 0; n < width; n += kLanes) {
      Floats some = load(scores + n);
      if (n < first || n + kLanes > end) {
        const Ints places = lanes + static_cast<int32_t>(n);
        const Ints is_seen =
            (places >= static_cast<int32_t>(first)) & (places < static_cast<int32_t>(end));
        store(scores + n, some = is_seen ? some : spread(-kInfinity));
      }
      highest = some > highest ? some : highest;
    }
    highest = spread(highest_of(highest));
    for (int64_t n = 0; n < width; n += kLanes) {
      const Floats weights = exponential(load(scores + n) - highest);
      store(scores + n, weights), total += weights;
    }
    return sum_of(total);
  }

  // Adds the weighted values of some blocks to as many columns as fill whole tiles, and returns the
  // first column that is left.
  template <int kStrips>
  int64_t mix(int64_t first_block, int64_t end_block, int64_t column) {
    for (; column + kStrips * kStrip <= size_; column += kStrips * kStrip) {
      for_each_tile<kStrips>([&](auto& tile, int64_t top) {
        tile.read(mixed_ + top * size_ + column, size_);
        for (int64_t block = first_block; block < end_block; ++block) {
          const int64_t first = most(first_, block * kBlock), place = place_of(block);
          const float* values[kStrips];
          int64_t leads[kStrips];
          for (int s = 0; s < kStrips; ++s) {
            values[s] = job_.values + place + first % kBlock * size_ + column + s * kStrip;
            leads[s] = place_of(block + end_block - first_block) - place;
          }
          const float* weights = scores_ + top * stride_ + first - first_block_ * kBlock;
          tile.add(weights, stride_, values, leads, size_,
                   least(end_, (block + 1) * kBlock) - first);
        }
        tile.write(mixed_ + top * size_ + column, size_);
      });
    }
    return column;
  }

  void mix_last_columns(int64_t first_block, int64_t end_block, int64_t column) {
    const int64_t end = column < size_ ? least(end_, end_block * kBlock) : 0;
    for (int64_t n = most(first_, first_block * kBlock); n < end; ++n) {
      const float* values = job_.values + place_of(n / kBlock) + n % kBlock * size_;
      for (int64_t q = 0; q < count_; ++q) {
        const float weight = scores_[q * stride_ + n - first_block_ * kBlock];
        for (int64_t k = column; k < size_; ++k) mixed_[q * size_ + k] += weight * values[k];
      }
    }
  }

  const AttentionJob& job_;
  const int64_t size_, group_, count_;
  const int64_t first_, end_;  // The positions that any of the queries sees.
  const int64_t first_block_, end_block_, stride_;
  float *const scores_, *const queries_, *const mixed_;
};

void attend(const AttentionJob& job) { Attending(job).run(); }

}  // namespace
}  // namespace tb
