// The host kernel: writes every byte of every block exactly once.
#pragma once

#include <atomic>
#include <cstring>

#include "stores.hpp"
#include "table.hpp"
#include "threads.hpp"

namespace tb {

// A thread takes some 30 us to start, so each must have a few hundred microseconds of copying.
constexpr int64_t kBytesPerThread = 4 << 20;
constexpr int64_t kMostThreads = 4;
// About a last-level cache. A smaller batch is better left in it, for the model to read.
constexpr int64_t kStreamingBytes = 32 << 20;

// For a source whose last axis is strided: a size known at compile time spares a call per element.
template <int kSize>
void pick(const uint8_t* source, int64_t stride, int64_t count, uint8_t* target) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * kSize, source + i * stride, kSize);
}

// Writes the `bytes` of the target that `axis` spans.
template <class Stores>
void write_axis(const Block& block, const Axis* axes, int axis, const uint8_t* source,
                uint8_t* target, int64_t bytes) {
  const Axis& at = axes[axis];
  const int64_t step = axis == 0 ? 1 : bytes / at.padded;
  const int64_t real = at.count * step;
  uint8_t* data = block.left ? target + (bytes - real) : target;
  const bool elementwise = axis == 1 && source && axes[0].count == step;
  if (elementwise && step <= 8 && (step & (step - 1)) == 0) {
    const auto copy = step == 1 ? pick<1> : step == 2 ? pick<2> : step == 4 ? pick<4> : pick<8>;
    copy(source, at.stride, at.count, data);
  } else if (axis > 0) {
    for (int64_t i = 0; i < at.count; ++i) {
      const uint8_t* entry = source ? source + i * at.stride : nullptr;
      write_axis<Stores>(block, axes, axis - 1, entry, data + i * step, step);
    }
  } else if (source) {
    Stores::copy(data, source, real);
  } else {
    std::memset(data, 1, real);
  }
  Stores::fill(block.left ? target : target + real, bytes - real, block.pad);
}

// Writes the blocks whose numbers `next` yields, until it yields one beyond the table.
template <class Stores, class Next>
void write_blocks(const Table& table, Next next) {
  for (size_t i = next(); i < table.blocks.size(); i = next()) {
    const Block& block = table.blocks[i];
    write_axis<Stores>(block, &table.axes[block.first_axis], block.rank - 1, block.source,
                       block.target, block.bytes);
  }
  Stores::finish();
}

inline void write_table(const Table& table, int64_t threads) {
  const auto write = [&](auto next) {
    if (table.bytes < kStreamingBytes) return write_blocks<CachedStores>(table, next);
    write_blocks<StreamingStores>(table, next);
  };
  const auto blocks = static_cast<int64_t>(table.blocks.size());
  threads = std::min({threads, kMostThreads, table.bytes / kBytesPerThread, blocks});
  if (threads <= 1) return write([taken = size_t{0}]() mutable { return taken++; });
  std::atomic<size_t> taken{0};
  run_on_threads(threads, [&] { write([&] { return taken++; }); });
}

}  // namespace tb
