// Finds the sets of kernels that this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "jobs.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tb {

// The fastest comes first.
inline std::vector<std::pair<std::string, Kernels>> instruction_sets() {
  std::vector<std::pair<std::string, Kernels>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni"))
      sets.emplace_back("avx512_vnni", avx512_kernels(true));
    sets.emplace_back("avx512", avx512_kernels(false));
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    constexpr unsigned kAvxVnni = 1 << 4;  // Not every compiler has a name for it.
    unsigned features = 0, other = 0;
    __get_cpuid_count(7, 1, &features, &other, &other, &other);
    if (features & kAvxVnni) sets.emplace_back("avx2_vnni", avx2_kernels(true));
    sets.emplace_back("avx2", avx2_kernels(false));
  }
#endif
  sets.emplace_back("portable", portable_kernels(false));
  sets.emplace_back("simulated", simulated_kernels(true));
  return sets;
}

// Intel's processors have that instruction too, but it is no faster there than two in FP32.
inline bool has_fast_bf16_dots() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace tb
