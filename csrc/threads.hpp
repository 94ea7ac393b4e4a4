// Shares out work among threads that last for one call.
#pragma once

#include <cstdint>
#include <system_error>
#include <thread>
#include <vector>

namespace tb {

// Runs `work` on this thread and on up to `threads - 1` others. It must take tasks until none is
// left, so that any number of threads finishes them all.
template <class Work>
void run_on_threads(int64_t threads, Work work) {
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  try {
    while (--threads) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // No more threads are to be had.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace tb
