// Shares out a layer's work among torch's own threads.
//
// Between two of torch's operators those threads spin, so any others would find the cores taken.
#pragma once

#include <atomic>

#include "threads.hpp"

// torch has loaded its OpenMP runtime before this module. In a torch without one, this is null.
extern "C" __attribute__((weak, visibility("default"))) void GOMP_parallel(void (*run)(void*),
                                                                           void* data,
                                                                           unsigned threads,
                                                                           unsigned flags);

namespace tb {

// It takes the same arguments as `run_on_threads`.
template <class Work>
void run_on_team(int64_t threads, Work work) {
  if (threads == 1 || !GOMP_parallel) return run_on_threads(threads, work);
  // The whole team is asked for, because a smaller one would make OpenMP end the other threads.
  std::atomic<int64_t> places{threads};
  auto join = [&] {
    if (places-- > 0) work();
  };
  GOMP_parallel([](void* data) { (*static_cast<decltype(join)*>(data))(); }, &join, 0, 0);
}

}  // namespace tb
