// The operators between two products, which take one token at a time while it is in the cache.
#pragma once

#include "vectors.hpp"

namespace tb {
namespace {

struct Operands {
  float* result;
  const float *left, *right;
  int64_t length, left_step, right_step;
};

template <class Function>
TB_INLINE void map(const Operands& each, Function function) {
  const auto [result, left, right, length, left_step, right_step] = each;
  const int64_t whole = length - length % kLanes;
  int64_t n = 0;
  if (left_step == 1 && right_step == 1) {
    for (; n < whole; n += kLanes) store(result + n, function(load(left + n), load(right + n)));
  } else if (left_step == 1 && right_step == 0) {
    const Floats same = spread(*right);
    for (; n < whole; n += kLanes) store(result + n, function(load(left + n), same));
  } else if (left_step == 0 && right_step == 1) {
    const Floats same = spread(*left);
    for (; n < whole; n += kLanes) store(result + n, function(same, load(right + n)));
  }
  for (; n < length; n += kLanes) {
    const Floats a = load_some(left + n * left_step, length - n, left_step);
    const Floats b = load_some(right + n * right_step, length - n, right_step);
    store_some(result + n, function(a, b), length - n);
  }
}

TB_INLINE float sum(const float* values, int64_t length) {
  Floats even{}, odd{};
  int64_t n = 0;
  for (; n + 2 * kLanes <= length; n += 2 * kLanes) {
    even += load(values + n), odd += load(values + n + kLanes);
  }
  for (; n < length; n += kLanes) even += load_some(values + n, length - n);
  return sum_of(even + odd);
}

// Stores the low 16 bits of what `narrowed` makes of each value. The length is even.
template <class Function>
TB_INLINE void store_halves(const Operands& each, Function narrowed) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const float* const values = each.left;
  float* const result = each.result;
  const int64_t length = each.length, whole = length - length % kLanes;
  for (int64_t n = 0; n < whole; n += kLanes) {
    store(result + n / 2, __builtin_convertvector(narrowed(load(values + n)), Halves));
  }
  if (whole < length) {
    const Bits last = narrowed(load_some(values + whole, length - whole));
    const Halves halves = __builtin_convertvector(last, Halves);
    std::memcpy(result + whole / 2, &halves, 2 * (length - whole));
  }
}

TB_INLINE void to_bf16(const Operands& each) {
  store_halves(each, [](Floats x) {
    const Bits nearest = ((Bits)x + 0x7fffu + ((Bits)x >> 16 & 1)) >> 16;
    return x == x ? nearest : Bits{} + 0x7fc0;
  });
}

// The scale depends on this token alone. It also keeps every sum of products with 8-bit weights
// within 32 bits. A NaN or an infinity passes into the scale, and so into all the token's results.
TB_INLINE void to_int16(const Operands& each) {
  constexpr float kLargest = 32767, kLargestSum = 16.5e6f, kSmallestScale = 1e-30f;
  Floats highest{}, total{};
  int64_t n = 0;
  for (; n + 2 * kLanes <= each.length; n += 2 * kLanes) {
    const Floats a = magnitude(load(each.left + n)), b = magnitude(load(each.left + n + kLanes));
    const Floats higher = a > b ? a : b;
    highest = higher > highest ? higher : highest, total += a + b;
  }
  for (; n < each.length; n += kLanes) {
    const Floats sizes = magnitude(load_some(each.left + n, each.length - n));
    highest = sizes > highest ? sizes : highest, total += sizes;
  }
  const float for_sum = sum_of(total) / kLargestSum, for_one = highest_of(highest) / kLargest;
  const float scale = (for_one > for_sum ? for_one : for_sum) + kSmallestScale, factor = 1 / scale;
  store_halves(each, [&](Floats x) { return (Bits)(x * factor + kRounder); });
  each.result[each.length / 2] = scale;
  each.result[each.length / 2 + 1] = sum(each.left, each.length);
}

TB_INLINE void apply_one(Operator what, const Operands& each) {
  switch (what) {
    case Operator::kCopy:
      return map(each, [](Floats a, Floats) { return a; });
    case Operator::kAdd:
      return map(each, [](Floats a, Floats b) { return a + b; });
    case Operator::kSubtract:
      return map(each, [](Floats a, Floats b) { return a - b; });
    case Operator::kMultiply:
      return map(each, [](Floats a, Floats b) { return a * b; });
    case Operator::kDivide:
      return map(each, [](Floats a, Floats b) { return a / b; });
    case Operator::kMaximum:  // As in torch, a NaN on either side wins.
      return map(each, [](Floats a, Floats b) { return (a < b) | (b != b) ? b : a; });
    case Operator::kMinimum:
      return map(each, [](Floats a, Floats b) { return (a > b) | (b != b) ? b : a; });
    case Operator::kRsqrt:
      for (int64_t n = 0; n < each.length; ++n) {
        each.result[n] = 1 / __builtin_sqrtf(each.left[n * each.left_step]);
      }
      return;
    case Operator::kSigmoid:
      return map(each, [](Floats a, Floats) { return sigmoid(a); });
    case Operator::kGelu:
      return map(each, [](Floats a, Floats) { return gelu(a); });
    case Operator::kSum:
      return store(each.result, sum(each.left, each.length));
    case Operator::kToBf16:
      return to_bf16(each);
    case Operator::kToInt16:
      return to_int16(each);
  }
}

void apply(const Instruction* instructions, int64_t count, const Space* spaces, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const auto at = [&](const Operand& operand) {
      const Space& space = spaces[operand.space];
      return space.first_row + row * space.stride + operand.offset;
    };
    for (const Instruction* next = instructions; next < instructions + count; ++next) {
      const auto& [what, length, result, left, right] = *next;
      apply_one(what, {at(result), at(left), at(right), length, left.step, right.step});
    }
  }
}

}  // namespace
}  // namespace tb
