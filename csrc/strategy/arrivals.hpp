// Remembers the times that the strategy gave out, to tell them from one that a client sent.
//
// The parameter's name is no protection. Triton's infer endpoints refuse a name that starts with
// "triton_", but a forwarded header may have it, and the generate endpoint passes on anything.
#pragma once

#include <time.h>

#include <cstddef>
#include <cstdint>

#include "triton_api.hpp"

namespace tritonbatch::strategy {

class Arrivals {
 public:
  // Returns the present time, in nanoseconds of CLOCK_MONOTONIC.
  int64_t record(const Request* request) {
    timespec now{};
    clock_gettime(CLOCK_MONOTONIC, &now);
    const int64_t time = int64_t{now.tv_sec} * 1'000'000'000 + now.tv_nsec;
    entries_[recorded_++ % kCapacity] = {request, time};
    return time;
  }

  bool contains(const Request* request, int64_t time) const {
    for (size_t age = 1; age <= kCapacity && age <= recorded_; ++age) {
      const Entry& entry = entries_[(recorded_ - age) % kCapacity];
      if (entry.request == request) return entry.time == time;
    }
    return false;
  }

 private:
  // Triton does not say when a request leaves its queue, so the oldest entries make way. A request
  // that is overtaken by this many others is given a new time.
  static constexpr size_t kCapacity = 4096;

  struct Entry {
    const Request* request;
    int64_t time;
  };

  Entry entries_[kCapacity];
  size_t recorded_ = 0;
};

}  // namespace tritonbatch::strategy
