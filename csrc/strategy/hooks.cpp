// The five functions that Triton calls in a batch strategy. They run inside the server, so no
// exception leaves them. A null batcher stands for a model that the strategy leaves alone.
#include "batcher.hpp"
#include "settings.hpp"
#include "triton_api.hpp"

using namespace tritonbatch::strategy;

// tritonbatch/_strategy.py knows a copy of any release by this text, so it must never change.
[[gnu::used]] static const char kSignature[] = "This is the batch strategy of tritonbatch.";

#pragma GCC visibility push(default)
extern "C" {

Error* TRITONBACKEND_ModelBatcherInitialize(void** batcher, Model* model) noexcept {
  *batcher = nullptr;
  try {
    Settings settings;
    if (Error* error = read_settings(model, settings)) return error;
    if (settings.active) *batcher = Batcher::acquire(settings);
  } catch (...) {
    // The server's log needs memory, and a lack of that is the likely cause.
    std::fputs("tritonbatch: the batch strategy is off, because it could not start\n", stderr);
  }
  return nullptr;
}

Error* TRITONBACKEND_ModelBatcherFinalize(void* batcher) noexcept {
  if (batcher) static_cast<Batcher*>(batcher)->release();
  return nullptr;
}

Error* TRITONBACKEND_ModelBatchInitialize(void* batcher, void** list) noexcept {
  if (batcher) static_cast<Batcher*>(batcher)->start_list();
  *list = batcher;
  return nullptr;
}

Error* TRITONBACKEND_ModelBatchIncludeRequest(Request* request, void* list,
                                              bool* include) noexcept {
  try {
    *include = !list || static_cast<Batcher*>(list)->admit(request);
  } catch (...) {
    *include = true;  // The request is served as it would be with no strategy.
  }
  return nullptr;
}

Error* TRITONBACKEND_ModelBatchFinalize(void*) noexcept { return nullptr; }

}  // extern "C"
#pragma GCC visibility pop
