// What the strategy adds to a request, and how it measures one.
#pragma once

#include <cstdint>
#include <cstring>

#include "arrivals.hpp"
#include "triton_api.hpp"

namespace tritonbatch::strategy {

constexpr char kLevelParameter[] = "priority_level";
constexpr char kArrivalParameter[] = "triton_batch_arrived";

// Gives the request its level and the time, unless it has them. Triton may show one request to
// the strategy many times, and adding a parameter never replaces one of the same name.
inline void add_parameters(Request* request, bool has_levels, Arrivals& arrivals) {
  const TritonApi& api = triton();
  uint32_t count = 0;
  if (!api.ok(api.parameter_count(request, &count))) return;
  bool has_level = false;
  const int64_t* arrival = nullptr;
  for (uint32_t index = 0; index < count; ++index) {
    const char* name = nullptr;
    const void* value = nullptr;
    int type = 0;
    if (!api.ok(api.parameter_at(request, index, &name, &type, &value))) return;
    if (std::strcmp(name, kLevelParameter) == 0) has_level = true;
    if (std::strcmp(name, kArrivalParameter) == 0) {
      arrival = type == kIntegerParameter ? static_cast<const int64_t*>(value) : nullptr;
    }
  }
  // A time that the client sent stays, and the true one follows it. Of two equal names in a JSON
  // object, Python reads the last.
  if (arrival && arrivals.contains(request, *arrival)) return;
  uint64_t level = 0;
  if (has_levels && !has_level && api.ok(api.priority(request, &level))) {
    const int64_t fitted = level > INT64_MAX ? INT64_MAX : static_cast<int64_t>(level);
    api.ok(api.set_integer_parameter(request, kLevelParameter, fitted));
  }
  api.ok(api.set_integer_parameter(request, kArrivalParameter, arrivals.record(request)));
}

inline uint64_t saturating_add(uint64_t a, uint64_t b) {
  uint64_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? UINT64_MAX : sum;
}

inline uint64_t saturating_multiply(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

// The elements in all rows of all inputs. A BYTES element counts as one, whatever its length.
inline uint64_t count_elements(Request* request) {
  const TritonApi& api = triton();
  uint32_t count = 0;
  if (!api.ok(api.input_count(request, &count))) return 0;
  uint64_t total = 0;
  for (uint32_t index = 0; index < count; ++index) {
    Input* input = nullptr;
    const int64_t* shape = nullptr;
    uint32_t rank = 0;
    if (!api.ok(api.input_at(request, index, &input)) ||
        !api.ok(api.input_properties(input, nullptr, nullptr, &shape, &rank, nullptr, nullptr))) {
      continue;
    }
    uint64_t elements = 1;
    for (uint32_t axis = 0; axis < rank; ++axis) {
      elements = saturating_multiply(elements, static_cast<uint64_t>(shape[axis]));
    }
    total = saturating_add(total, elements);
  }
  return total;
}

}  // namespace tritonbatch::strategy
