// Two ways for the host kernel to write a run of bytes: through the cache, or past it.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tb {

// memcpy and memset choose vector instructions at run time, which keeps the build portable.
struct CachedStores {
  static void copy(uint8_t* target, const uint8_t* source, int64_t bytes) {
    std::memcpy(target, source, bytes);
  }

  static void fill(uint8_t* target, int64_t bytes, uint64_t pad) {
    if (bytes == 0) return;
    if (pad == (pad & 0xff) * 0x0101010101010101ULL) {
      std::memset(target, static_cast<int>(pad & 0xff), bytes);
      return;
    }
    int64_t done = 0;
    for (; done + 8 <= bytes; done += 8) std::memcpy(target + done, &pad, 8);
    std::memcpy(target + done, &pad, bytes - done);
  }

  static void finish() {}
};

#ifdef __SSE2__  // which every x86-64 has

// For a batch that no cache would hold: it spares reading each line before overwriting it.
// memcpy cannot choose this itself, since it sees one row at a time.
class StreamingStores {
 public:
  static void copy(uint8_t* target, const uint8_t* source, int64_t bytes) {
    const auto [first, end] = whole_lines(target, bytes);
    CachedStores::copy(target, source, first);
    for (int64_t at = first; at < end; at += sizeof(__m128i)) {
      stream(target + at, _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
    }
    CachedStores::copy(target + end, source + end, bytes - end);
  }

  static void fill(uint8_t* target, int64_t bytes, uint64_t pad) {
    const auto [first, end] = whole_lines(target, bytes);
    const __m128i pads = _mm_set1_epi64x(static_cast<int64_t>(pad));
    CachedStores::fill(target, first, pad);
    for (int64_t at = first; at < end; at += sizeof(__m128i)) stream(target + at, pads);
    CachedStores::fill(target + end, bytes - end, pad);
  }

  // Streamed bytes are visible to other threads and devices only after this.
  static void finish() { _mm_sfence(); }

 private:
  static constexpr int64_t kLine = 64, kShortestRun = 4096;

  struct Range {
    int64_t first, end;
  };

  static Range whole_lines(const uint8_t* target, int64_t bytes) {
    if (bytes < kShortestRun) return {bytes, bytes};
    const int64_t first = -reinterpret_cast<uintptr_t>(target) % kLine;
    return {first, first + (bytes - first) / kLine * kLine};
  }

  static void stream(uint8_t* target, __m128i value) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(target), value);
  }
};

#else
using StreamingStores = CachedStores;
#endif

}  // namespace tb
