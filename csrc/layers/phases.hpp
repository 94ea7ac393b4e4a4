// Runs a list of phases on a team of threads. A phase starts once the one before it has ended.
//
// A phase waits for its tasks and not for the threads, as a barrier would. So a thread that the
// system has taken off its core holds nobody up, unless it is in the middle of a task.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <thread>

#include "team.hpp"

namespace tb {

class Phases {
 public:
  using Work = std::function<void(int64_t task, int64_t thread)>;

  void add(int64_t tasks, Work work) {
    if (tasks) phases_.emplace_back(tasks, std::move(work));
  }

  // Goes on until a phase ends after so many seconds. Returns whether all have ended.
  bool run(int64_t threads, double seconds) {
    using Clock = std::chrono::steady_clock;
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    alignas(64) std::atomic<size_t> current{next_};
    std::atomic<int64_t> started{0};
    run_on_team(threads, [&] {
      const int64_t thread = started++;
      for (size_t number; (number = current) < phases_.size();) {
        Phase& phase = phases_[number];
        if (const int64_t task = phase.taken++; task >= phase.tasks) {
          wait_while([&] { return current == number; });
        } else if (phase.work(task, thread); ++phase.finished == phase.tasks) {
          next_ = number + 1;
          current = Clock::now() < deadline ? next_ : phases_.size();
        }
      }
    });
    return next_ == phases_.size();
  }

 private:
  struct alignas(64) Phase {
    Phase(int64_t tasks, Work work) : tasks(tasks), work(std::move(work)) {}
    const int64_t tasks;
    const Work work;
    std::atomic<int64_t> taken{0}, finished{0};
  };

  // Most waits are short. In a long one, the thread that is awaited may need this very core.
  template <class Condition>
  static void wait_while(Condition holds) {
    constexpr int kSpins = 1000;
    for (int spins = 0; holds(); spins += spins < kSpins) {
      if (spins == kSpins) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  std::deque<Phase> phases_;
  size_t next_ = 0;
};

}  // namespace tb
