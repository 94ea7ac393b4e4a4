// The vector instructions of the set that this file is being compiled for.
//
// All kernels have internal linkage and call no templates of the standard library. The linker could
// otherwise take a function with wide instructions for the copy that every processor runs.
#pragma once

#include <cstring>

#include "layers/jobs.hpp"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// A build that only tests use is left compact, so that it compiles quickly.
#if defined(TB_COMPACT)
#define TB_INLINE inline
#define TB_INLINED
#else
#define TB_INLINE inline __attribute__((always_inline))
#define TB_INLINED __attribute__((always_inline))
#endif

namespace tb {
namespace {

#if defined(__AVX512BW__) || defined(TB_SIMULATED)
constexpr int kLanes = 16, kSumRegisters = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSumRegisters = 12;
#else
constexpr int kLanes = 4, kSumRegisters = 12;
#endif
constexpr int kVectorsInStrip = kStrip / kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 12582912.f;  // Adding it leaves the nearest integer in the low bits.

TB_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
TB_INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

template <class Value = Floats>
TB_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
TB_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

TB_INLINE Floats spread(float value) { return value - Floats{}; }

// These two take the first `count` lanes only.
TB_INLINE Floats load_some(const float* from, int64_t count, int64_t step = 1) {
  if (count >= kLanes && step == 1) return load(from);
  Floats values{};
  for (int64_t n = 0; n < least(count, kLanes); ++n) values[n] = from[n * step];
  return values;
}

TB_INLINE void store_some(float* to, Floats values, int64_t count) {
  if (count >= kLanes) return store(to, values);
  for (int64_t n = 0; n < count; ++n) to[n] = values[n];
}

// Combines a vector's two halves with each other, until one value is left.
template <int kCount = kLanes, class Vector, class Function>
TB_INLINE float fold(Vector values, Function combine) {
  if constexpr (kCount == 2) {
    return combine(values[0], values[1]);
  } else {
    typedef float Half __attribute__((vector_size(2 * kCount)));
    Half halves[2];
    std::memcpy(halves, &values, sizeof halves);
    return fold<kCount / 2>(combine(halves[0], halves[1]), combine);
  }
}

TB_INLINE float sum_of(Floats values) {
  return fold(values, [](auto a, auto b) { return a + b; });
}

TB_INLINE float highest_of(Floats values) {
  return fold(values, [](auto a, auto b) { return a > b ? a : b; });
}

TB_INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffffu); }

// Each of the functions that add to a sum pins it to its register. GCC would otherwise move the
// sums about, and a tile leaves no register to spare for that.
TB_INLINE Floats add_product(Floats sums, Floats a, Floats b) {
#if defined(__AVX2__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return sums + a * b;
#endif
}

// Puts four bytes into every lane. The form for floats, unlike the other, takes no arithmetic unit.
TB_INLINE Bits load_spread(const float* from) {
#if defined(__AVX2__)
  Bits bits;
  asm("vbroadcastss %1, %0" : "=v"(bits) : "m"(*from));
  return bits;
#else
  return Bits{} + load<uint32_t>(from);
#endif
}

// Each lane holds two BF16 numbers. These give the first and the second as floats.
TB_INLINE Floats first_halves(Bits pairs) { return (Floats)(pairs << 16); }
TB_INLINE Floats second_halves(Bits pairs) { return (Floats)(pairs & 0xffff0000u); }

// Reads two 8-bit integers for each lane, as 16-bit ones.
TB_INLINE Shorts load_widened(const char* from) {
#if defined(__AVX512BW__)
  return (Shorts)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
}

// For each lane, the sum of the products of its two integers in `a` with its two in `b`.
TB_INLINE Ints integer_dot(Bits a, Bits b) {
#if defined(__AVX2__)
  Ints dots;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(dots) : "v"(a), "v"(b));
  return dots;
#else
  const Ints firsts = ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
  return firsts + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

TB_INLINE Ints add_integers(Ints sums, Ints more) {
#if defined(__AVX2__)
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(more));
  return sums;
#else
  return sums + more;
#endif
}

// VNNI does both in one instruction.
TB_INLINE Ints add_integer_dot(Ints sums, Bits a, Bits b) {
#if defined(__AVX512BW__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
  sums += integer_dot(a, b);
#endif
  return sums;
}

// The same for BF16 numbers. Only a processor that has this instruction is asked for it.
TB_INLINE Floats add_bf16_dot(Floats sums, Bits a, Bits b) {
#if defined(__AVX512BW__)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return sums + second_halves(a) * second_halves(b) + first_halves(a) * first_halves(b);
#endif
}

// e to the power of x, for x up to 0. Below -60 it gives 0, which keeps denormals out.
TB_INLINE Floats exponential(Floats x) {
  const Floats rounded = x * 1.44269504f + kRounder, whole = rounded - kRounder;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = rest * 1.38368461e-3f + 8.37481581e-3f;
  series = (series * rest + 4.16682251e-2f) * rest + 1.66664198e-1f;
  series = ((series * rest + 0.49999991f) * rest + 1.f) * rest + 1.f;
  const Floats power_of_two = (Floats)(((Bits)rounded + 127) << 23);
  return x < -60.f ? Floats{} : series * power_of_two;
}

TB_INLINE Floats sigmoid(Floats x) {
  const Floats small = exponential(-magnitude(x));
  return (x < 0.f ? small : spread(1.f)) / (1.f + small);
}

// x times the normal distribution's share below x, by formula 7.1.26 of Abramowitz and Stegun.
TB_INLINE Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + 0.2316419f * magnitude(x));
  Floats series = (0.530702715f * t - 0.726576014f) * t + 0.710706871f;
  series = (series * t - 0.142248368f) * t + 0.127414796f;
  const Floats tail = series * t * exponential(-0.5f * x * x);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// A tile is the sums of a few rows by a few strips, which stay in registers. With few rows it is
// wider, since the processor needs several sums at once to hide the latency of each.
constexpr int kNarrowTile = kLanes == 16 ? 4 : 1, kWideTile = kLanes == 8 ? 2 : kNarrowTile;

constexpr int most_rows(int strips) {
  return kSumRegisters / (strips * kVectorsInStrip) < 6 ? kSumRegisters / (strips * kVectorsInStrip)
                                                        : 6;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `work` with each index below `kCount`. The compiler sees that they are constants early
// enough to keep an array that they index in registers, which it fails to do with a loop.
template <int kCount, class Work>
TB_INLINE void unrolled(Work work) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(work);
  work(kCount - 1);
}

// Calls `work` with a count from 1 to `kMost` as a constant.
template <int kMost, class Work>
TB_INLINE void with_constant(int64_t count, Work work) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, work);
  }
  work(Constant<kMost>{});
}

}  // namespace
}  // namespace tb
