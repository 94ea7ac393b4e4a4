// What one thread of the CUDA kernel does. It also compiles for the host, where tests run it over
// the whole grid and under the sanitizers.
#pragma once

#include "batching/block.hpp"

#ifdef __CUDACC__
#define TB_ANYWHERE __host__ __device__ __forceinline__
#else
#define TB_ANYWHERE inline
#endif

namespace tb {

constexpr int kThreadsPerGroup = 256;
constexpr int64_t kChunk = 16;

// A struct of this alignment is loaded and stored with single 128-bit instructions.
struct alignas(kChunk) Chunk {
  uint64_t low, high;
};

// Rows of the grid take blocks; the threads along a row take that block's chunks.
struct Grid {
  int64_t groups, rows;
};

inline Grid grid_for(int64_t blocks, int64_t largest_bytes) {
  constexpr int64_t kBytesPerGroup = 4 * kChunk * kThreadsPerGroup, kLimit = 65535;
  const int64_t groups = largest_bytes / kBytesPerGroup + 1;
  return {groups < kLimit ? groups : kLimit, blocks < kLimit ? blocks : kLimit};
}

// The next `bytes` of the target are all padding, or all real and contiguous from `offset`.
struct Stretch {
  int64_t bytes;
  int64_t offset;
  bool real;
};

TB_ANYWHERE Stretch locate(const Block& block, const Axis* axes, int64_t at) {
  const Axis run = axes[0];
  int64_t outer = block.rank > 1 ? at / run.padded : 0;
  const int64_t column = at - outer * run.padded;
  int64_t offset = 0;
  for (int k = 1; k < block.rank; ++k) {
    const Axis axis = axes[k];
    const int64_t above = k + 1 < block.rank ? outer / axis.padded : 0;
    const int64_t index = outer - above * axis.padded - (block.left ? axis.padded - axis.count : 0);
    if (index < 0 || index >= axis.count) return {run.padded - column, 0, false};
    offset += index * axis.stride;
    outer = above;
  }
  const int64_t index = column - (block.left ? run.padded - run.count : 0);
  if (index < 0) return {-index, 0, false};
  if (index >= run.count) return {run.padded - column, 0, false};
  return {run.count - index, offset + index, true};
}

// Eight bytes, read in pieces as wide as their address allows.
template <class Piece>
TB_ANYWHERE uint64_t read_word(const uint8_t* source) {
  uint64_t word = 0;
  for (unsigned i = 0; i < 8 / sizeof(Piece); ++i) {
    word |= static_cast<uint64_t>(reinterpret_cast<const Piece*>(source)[i])
            << (8 * sizeof(Piece) * i);
  }
  return word;
}

TB_ANYWHERE Chunk read_chunk(const uint8_t* source) {
  const auto address = reinterpret_cast<uintptr_t>(source);
  if (address % kChunk == 0) {
#ifdef __CUDA_ARCH__
    const ulonglong2 wide = __ldg(reinterpret_cast<const ulonglong2*>(source));
    return {wide.x, wide.y};
#else
    return *reinterpret_cast<const Chunk*>(source);
#endif
  }
  if (address % 4 == 0) return {read_word<uint32_t>(source), read_word<uint32_t>(source + 8)};
  return {read_word<uint8_t>(source), read_word<uint8_t>(source + 8)};
}

TB_ANYWHERE void write_chunk(uint8_t* target, Chunk chunk) {
#ifdef __CUDA_ARCH__
  __stwb(reinterpret_cast<ulonglong2*>(target), make_ulonglong2(chunk.low, chunk.high));
#else
  *reinterpret_cast<Chunk*>(target) = chunk;
#endif
}

// Writes bytes [at, end) of a block, which lie within one aligned chunk.
TB_ANYWHERE void write_range(const Block& block, const Axis* axes, int64_t at, int64_t end) {
  constexpr uint64_t kOnes = 0x0101010101010101ULL;
  while (at < end) {
    const Stretch stretch = locate(block, axes, at);
    const uint8_t* source = stretch.real && block.source ? block.source + stretch.offset : nullptr;
    const uint64_t constant = stretch.real ? kOnes : block.pad;
    const int64_t bytes = stretch.bytes < end - at ? stretch.bytes : end - at;
    uint8_t* target = block.target + at;
    if (bytes == kChunk) {
      write_chunk(target, source ? read_chunk(source) : Chunk{constant, constant});
      return;
    }
    for (int64_t i = 0; i < bytes; ++i) {
      const int shift = 8 * static_cast<int>(reinterpret_cast<uintptr_t>(target + i) % 8);
      target[i] = source ? source[i] : static_cast<uint8_t>(constant >> shift);
    }
    at += bytes;
  }
}

// `thread` counts along a row of the grid.
TB_ANYWHERE void pad_thread(const Block* blocks, int64_t count, const Axis* axes, Grid grid,
                            int64_t row, int64_t thread) {
  const int64_t sweep = grid.groups * kThreadsPerGroup * kChunk;
  for (int64_t i = row; i < count; i += grid.rows) {
    const Block block = blocks[i];
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(block.target) % kChunk);
    for (int64_t at = thread * kChunk - skew; at < block.bytes; at += sweep) {
      const int64_t end = at + kChunk < block.bytes ? at + kChunk : block.bytes;
      write_range(block, axes + block.first_axis, at < 0 ? 0 : at, end);
    }
  }
}

}  // namespace tb
