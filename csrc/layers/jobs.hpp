// The pieces of work that one thread hands to a kernel, and the sets of kernels.
//
// The kernels are compiled once for each instruction set, so this header holds plain data only.
#pragma once

#include <cstdint>

namespace tb {

// Matrix products.

// A matrix is packed in strips of 16 outputs. A strip holds their biases, scales and centres, and
// then their weights in the order in which they are read. A weight's value is its centre plus its
// number times its scale. The narrow formats keep two inputs together.
constexpr int64_t kStrip = 16;
constexpr int64_t kStripHeaderBytes = 3 * kStrip * sizeof(float);

enum class Format {
  kFp32,
  kBf16,      // The weights are BF16, and every product and sum is in FP32.
  kBf16Only,  // The inputs are rounded to BF16 too, for the processor's own dot product.
  kInt8,  // The inputs are scaled to 16 bits, so that hardly any error but the weights' is left.
};

struct Matrix {
  const char* strips;
  Format format;
  int64_t inputs, outputs, strip_bytes;
};

// Strides count floats. For kBf16Only and kInt8, `values` holds what kToBf16 or kToInt16 has made.
struct ProductJob {
  Matrix matrix;
  const float* values;
  const float* shortcut;  // It is added to the result, whose stride it has. It may be null.
  float* result;
  int64_t value_stride, result_stride, rows, first_strip, end_strip;
  bool applies_relu;
};

// Operators on one token's values.

enum class Operator : int32_t {
  kCopy,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kRsqrt,
  kSigmoid,
  kGelu,
  kSum,      // It makes one value of all.
  kToBf16,   // It makes a word of each two values.
  kToInt16,  // Likewise, followed by the token's scale and the sum of its values.
};

// A program's values lie in a few spaces, which each have a row for every token.
struct Operand {
  int32_t space, offset, step;
};

struct Instruction {
  Operator what;
  int32_t length;
  Operand result, left, right;
};

struct Space {
  float* first_row;
  int64_t stride;  // With 0, all tokens have the same row.
};

// Attention.

// The tokens in one block of the key-value cache. For each head, a block has its keys as
// `[size, 16]`, which is a strip, and its values as `[16, size]`.
constexpr int64_t kBlock = kStrip;

struct Attention {
  int64_t heads, key_heads, size;
  float scale, softcap;  // A softcap of 0 is none.
  // A token sees so many tokens before and after itself, and only those of its own chunk.
  int64_t before, after, chunk;
};

// Some tokens of one row, for the heads that share one head of keys.
struct AttentionJob {
  Attention settings;
  const float* query;
  float* result;
  int64_t query_stride, result_stride, tokens, first_position, key_head;
  const float *keys, *values;  // Each is `[blocks, key_heads, 16 * size]`.
  const int64_t* block_table;
  int64_t key_count;
  const float* bias;  // For a head and two positions, what is added to the score. It may be null.
  int64_t bias_head_stride, bias_query_stride;
  float* scratch;  // For each query: twice its size, and its scores with room for 80 more.
};

struct Kernels {
  void (*multiply)(const ProductJob&);
  void (*apply)(const Instruction*, int64_t count, const Space*, int64_t rows);
  void (*attend)(const AttentionJob&);
  int64_t strips_at_once;  // A product's job starts and ends at a multiple of this.
};

// `has_dots` says whether the processor has VNNI, the dot product of integers.
Kernels portable_kernels(bool has_dots);
Kernels avx2_kernels(bool has_dots);
Kernels avx512_kernels(bool has_dots);
// These are the kernels of AVX-512, with its special instructions written out, for any processor.
Kernels simulated_kernels(bool has_dots);

}  // namespace tb
