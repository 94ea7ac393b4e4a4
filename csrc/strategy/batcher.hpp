// The strategy's state for one loaded model.
#pragma once

#include <atomic>
#include <cstdint>

#include "arrivals.hpp"
#include "request.hpp"
#include "settings.hpp"

namespace tritonbatch::strategy {

// Triton forms a model's lists one at a time, on one thread, so the count for the current list
// lives here. An object for each list would leak, because Triton does not finalize every list.
class Batcher {
 public:
  // Triton finalizes a batcher before it stops the thread that forms lists, and that thread may
  // still start an empty one. So a batcher is never freed. It is used again for a later model.
  static Batcher* acquire(const Settings& settings) {
    Batcher* batcher = newest_.load();
    while (batcher && batcher->in_use_.exchange(true)) batcher = batcher->older_;
    if (!batcher) {
      batcher = new Batcher;
      while (!newest_.compare_exchange_weak(batcher->older_, batcher)) {
      }
    }
    batcher->settings_ = settings;
    return batcher;
  }

  void release() { in_use_ = false; }

  void start_list() {
    list_is_empty_ = true;
    list_elements_ = 0;
  }

  // Tells whether the request joins the current list. If not, Triton ends the list before it.
  bool admit(Request* request) {
    add_parameters(request, settings_.has_levels, arrivals_);
    if (settings_.max_list_elements == kNoBudget) return true;
    const uint64_t total = saturating_add(list_elements_, count_elements(request));
    // Triton would offer a refused first request again and again, and never serve it.
    if (!list_is_empty_ && total > settings_.max_list_elements) return false;
    list_is_empty_ = false;
    list_elements_ = total;
    return true;
  }

 private:
  static inline std::atomic<Batcher*> newest_{nullptr};
  Batcher* older_ = nullptr;
  std::atomic<bool> in_use_{true};

  Settings settings_;
  Arrivals arrivals_;
  std::atomic<bool> list_is_empty_{true};
  std::atomic<uint64_t> list_elements_{0};
};

}  // namespace tritonbatch::strategy
