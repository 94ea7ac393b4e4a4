// The host kernel: writes every byte of every block exactly once.
// memcpy and memset choose vector instructions at run time, which keeps the build portable.
#pragma once

#include <atomic>
#include <cstring>
#include <system_error>
#include <thread>

#include "table.hpp"

namespace tb {

// A thread takes some 30 us to start, so each must have a few hundred microseconds of copying.
constexpr int64_t kBytesPerThread = 4 << 20;
constexpr int64_t kMostThreads = 4;

inline void fill(uint8_t* target, int64_t bytes, uint64_t pad) {
  if (bytes == 0) return;
  if (pad == (pad & 0xff) * 0x0101010101010101ULL) {
    std::memset(target, static_cast<int>(pad & 0xff), bytes);
    return;
  }
  int64_t done = 0;
  for (; done + 8 <= bytes; done += 8) std::memcpy(target + done, &pad, 8);
  std::memcpy(target + done, &pad, bytes - done);
}

// For a source whose last axis is strided: a size known at compile time spares a call per element.
template <int kSize>
void pick(const uint8_t* source, int64_t stride, int64_t count, uint8_t* target) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * kSize, source + i * stride, kSize);
}

// Writes the `bytes` of the target that `axis` spans.
inline void write_axis(const Block& block, const Axis* axes, int axis, const uint8_t* source,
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
      write_axis(block, axes, axis - 1, entry, data + i * step, step);
    }
  } else if (source) {
    std::memcpy(data, source, real);
  } else {
    std::memset(data, 1, real);
  }
  fill(block.left ? target : target + real, bytes - real, block.pad);
}

inline void write_block(const Table& table, const Block& block) {
  write_axis(block, &table.axes[block.first_axis], block.rank - 1, block.source, block.target,
             block.bytes);
}

inline void write_table(const Table& table, int64_t threads) {
  const auto blocks = static_cast<int64_t>(table.blocks.size());
  threads = std::min({threads, kMostThreads, table.bytes / kBytesPerThread, blocks});
  if (threads <= 1) {
    for (const Block& block : table.blocks) write_block(table, block);
    return;
  }
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    for (int64_t i = next++; i < blocks; i = next++) write_block(table, table.blocks[i]);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (--threads) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // No more threads are to be had; those that run finish the table.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace tb
