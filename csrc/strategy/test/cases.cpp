// Loads the strategy as Triton does, and tries what a real server cannot be made to do on demand.
// The arguments are the library's path and the name of this copy of the fake server.
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>

#include "fake_triton.hpp"

#define CHECK(condition)                                                 \
  if (!(condition)) {                                                    \
    std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
    std::abort();                                                        \
  }

namespace {

using namespace fake;
using Lists = std::vector<int>;

void* library;

template <typename... Arguments>
std::unique_ptr<Error> call(const std::string& hook, Arguments... arguments) {
  void* function = dlsym(library, ("TRITONBACKEND_Model" + hook).c_str());
  CHECK(function);
  return std::unique_ptr<Error>(reinterpret_cast<Error* (*)(Arguments...)>(function)(arguments...));
}

// The names of the settings also occur where they mean nothing, in strings and nested objects.
std::string config_with(const std::string& budget) {
  return R"({"name":"a\\","input":[{"name":"\"}]","parameters":{"max_list_elements":7}}],)"
         R"( "dynamic_batching" : {"x":{"priority_levels":0},"priority_levels":3},"parameters":{)"
         R"("TRITON_BATCH_STRATEGY_PATH":{},"note":{"string_value":"max_list_elements"},)"
         R"("max_list_elements":{"string_value":")" +
         budget + "\"}}}";
}

struct Loaded {
  void* batcher = nullptr;
  std::unique_ptr<Error> error;

  explicit Loaded(const std::string& config, const std::string& folder = "absent") {
    Model model{config, folder};
    error = call("BatcherInitialize", &batcher, &model);
  }
  // Triton also finalizes a batcher that failed to initialize.
  ~Loaded() { CHECK(!call("BatcherFinalize", batcher)); }

  // The number of requests in each list. Like Triton, it does not finalize every list.
  Lists form_lists(std::vector<Request>& queue) const {
    Lists lists;
    for (size_t next = 0; next < queue.size();) {
      void* list = nullptr;
      CHECK(!call("BatchInitialize", batcher, &list));
      const size_t first = next;
      for (bool include = true; include && next < queue.size(); next += include) {
        include = false;
        CHECK(!call("BatchIncludeRequest", &queue[next], list, &include));
      }
      CHECK(next > first);
      lists.push_back(next - first);
      if (lists.size() % 2) CHECK(!call("BatchFinalize", list));
    }
    return lists;
  }

  Lists lists_of(const std::vector<Shape>& shapes) const {
    std::vector<Request> queue;
    for (const Shape& shape : shapes) queue.push_back({{shape}});
    return form_lists(queue);
  }

  bool adds_parameters() const {
    std::vector<Request> queue{{{{1}}}};
    form_lists(queue);
    return !queue[0].parameters.empty();
  }
};

void a_list_ends_before_the_budget() {
  const Loaded model(config_with(" 100 "));
  CHECK(model.lists_of({{1, 40}, {2, 30}, {1}, {150}, {0}, {10}, {}}) == Lists({2, 1, 1, 3}));
  CHECK(model.lists_of({{0}, {101}}) == Lists({1, 1}));
  const int64_t big = int64_t{1} << 32;
  CHECK(model.lists_of({{1}, {big, big}, {1}, {big, big, 0}}) == Lists({1, 1, 2}));
}

void parameters_are_added_once() {
  const Loaded model(config_with("1"));
  std::vector<Request> queue{{{{1}}, 3},
                             {{{1}}, 3, {{"priority_level", kString, 0}}},
                             {{{1}}, UINT64_MAX, {{"triton_batch_arrived", kString, 0}}}};
  model.form_lists(queue);
  const int64_t first = queue[0].parameters.back().value;
  model.form_lists(queue);
  CHECK(queue[0].parameters.size() == 2 && queue[0].parameters[0].value == 3);
  CHECK(first > 0 && queue[0].parameters[1].value == first);
  CHECK(queue[1].parameters.size() == 2 && queue[1].parameters[1].name == "triton_batch_arrived");
  CHECK(queue[2].parameters.size() == 3 && queue[2].parameters[1].value == INT64_MAX);
  CHECK(queue[2].parameters[2].value >= first);
}

void only_a_time_that_the_strategy_gave_is_kept() {
  const Loaded model(config_with("100"));
  std::vector<Request> first{{{{1}}}};
  model.form_lists(first);
  const Parameter given = first[0].parameters.back();
  std::vector<Request> others(5000, {{{1}}, 1, {given}});
  model.form_lists(others);
  for (const Request& other : others) CHECK(other.parameters.size() == 3);
  CHECK(others.back().parameters.back().value > given.value);
  // So many have overtaken the first request that it gets a new time, but no second level.
  model.form_lists(first);
  CHECK(first[0].parameters.size() == 3 && first[0].parameters.back().value > given.value);
}

void a_malformed_budget_is_refused() {
  for (const std::string& budget : {std::string(), std::string("0"), std::string("-1"),
                                    std::string("1\xC3\xA9%s%n"), std::string(5000, '9')}) {
    const Loaded model(config_with(budget));
    CHECK(model.error && model.error->text.find("\"4096\" } }") != std::string::npos);
  }
}

void a_damaged_config_is_never_read_past_its_end() {
  const std::string whole = config_with("100");
  for (size_t at = 0; at < whole.size(); ++at) {
    Loaded(whole.substr(0, at)).adds_parameters();
    for (const char letter : {'"', '\\', '{', '}', ']', ',', '\0'}) {
      Loaded(std::string(whole).replace(at, 1, 1, letter)).adds_parameters();
    }
  }
}

void every_request_is_served_whichever_call_fails() {
  for (const bool throws : {false, true}) {
    for (int calls_before = 0;; ++calls_before) {
      fault = {calls_before, throws};
      log.clear();
      const Loaded model(config_with("100"));
      CHECK(!model.error);
      CHECK(model.batcher || throws || log.find("is off") != std::string::npos);
      model.lists_of({{60}, {60}, {60}});
      if (fault.calls_before >= 0) break;  // There were fewer calls, so each has had its turn.
    }
  }
  fault = {};
}

void a_list_may_start_while_the_model_is_unloaded() {
  void* finalized = Loaded(config_with("100")).batcher;
  void* list = nullptr;
  CHECK(finalized && !call("BatchInitialize", finalized, &list));
  CHECK(!call("BatchInitialize", static_cast<void*>(nullptr), &list));
  CHECK(Loaded(config_with("100")).batcher == finalized);
}

void models_keep_their_own_budgets_on_many_threads() {
  std::vector<std::thread> threads;
  for (const int budget : {1, 2, 3, 6}) {
    threads.emplace_back([budget] {
      for (int round = 0; round < 500; ++round) {
        const Loaded model(config_with(std::to_string(budget)));
        CHECK(model.lists_of(std::vector<Shape>(6, {1})) == Lists(6 / budget, budget));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void a_copy_in_the_backend_leaves_other_models_alone() {
  char folder[] = "model-XXXXXX";
  CHECK(mkdtemp(folder));
  const std::string version = folder + std::string("/1"), source = version + "/model.py";
  CHECK(mkdir(version.c_str(), 0700) == 0);
  const auto is_served = [&](const std::string& text) {
    FILE* file = std::fopen(source.c_str(), "w");
    CHECK(file && std::fputs(text.c_str(), file) >= 0 && std::fclose(file) == 0);
    return Loaded("{}", folder).adds_parameters();
  };
  CHECK(is_served(std::string(100000, '#') + "\nimport tritonbatch"));
  CHECK(!is_served("import numpy  # and not tritonbatch\n"));
  CHECK(!is_served("\xEF"));
  CHECK(!Loaded("{}", std::string(5000, 'a')).adds_parameters());
  CHECK(unlink(source.c_str()) == 0 && rmdir(version.c_str()) == 0 && rmdir(folder) == 0);
}

void it_is_off() {
  const Loaded model(config_with("100"));
  CHECK(!model.error && !model.adds_parameters());
  CHECK(model.lists_of({{90}, {90}}) == Lists({2}));
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count == 3);
  library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
  CHECK(library);
  const std::string server = arguments[2];
  if (server == "whole_server") {
    a_list_ends_before_the_budget();
    parameters_are_added_once();
    only_a_time_that_the_strategy_gave_is_kept();
    a_malformed_budget_is_refused();
    a_damaged_config_is_never_read_past_its_end();
    every_request_is_served_whichever_call_fails();
    a_list_may_start_while_the_model_is_unloaded();
    models_keep_their_own_budgets_on_many_threads();
    a_copy_in_the_backend_leaves_other_models_alone();
  } else {
    it_is_off();
  }
  if (server == "server_without_priority") {
    CHECK(log.find("lacks TRITONSERVER_InferenceRequestPriorityUInt64") != std::string::npos);
  }
  // Triton's thread may call a hook after the library is closed.
  CHECK(dlclose(library) == 0 && dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD));
  std::puts("all passed");
}
