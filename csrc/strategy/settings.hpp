// Reads what a model's config asks of the strategy.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string_view>

#include "json.hpp"
#include "model_folder.hpp"
#include "triton_api.hpp"

namespace tritonbatch::strategy {

constexpr uint64_t kNoBudget = UINT64_MAX;

struct Settings {
  bool active = false;
  bool has_levels = false;
  uint64_t max_list_elements = kNoBudget;
};

// Takes up to 18 decimal digits, with spaces around them. Anything else gives 0.
inline uint64_t parse_budget(std::string_view text) {
  while (!text.empty() && text.front() == ' ') text.remove_prefix(1);
  while (!text.empty() && text.back() == ' ') text.remove_suffix(1);
  if (text.size() > 18) return 0;
  uint64_t value = 0;
  for (const char digit : text) {
    if (digit < '0' || digit > '9') return 0;
    value = value * 10 + (digit - '0');
  }
  return value;
}

inline Error* malformed_budget(std::string_view given) {
  // The message must be valid UTF-8 wherever the value is cut, so only ASCII is repeated.
  char shown[41] = {};
  for (size_t i = 0; i < given.size() && i + 1 < sizeof shown; ++i) {
    shown[i] = given[i] >= ' ' && given[i] <= '~' ? given[i] : '?';
  }
  char text[256];
  std::snprintf(text, sizeof text,
                "max_list_elements is '%s', expected a whole number from 1 up. Write: parameters { "
                "key: \"max_list_elements\" value { string_value: \"4096\" } }",
                shown);
  return triton().error_new(kInvalidArgument, text);
}

inline void warn_that_it_is_off(const char* reason, const char* detail = "") {
  char text[320];
  std::snprintf(text, sizeof text,
                "tritonbatch: the batch strategy is off, because %s%s. max_list_elements has no "
                "effect, and a model sees a level only if the client sends priority_level",
                reason, detail);
  triton().warn(text);
}

// Owns the message in which Triton hands over a model's config.
class Config {
 public:
  Config() = default;
  Config(const Config&) = delete;
  Config& operator=(const Config&) = delete;
  ~Config() {
    if (message_) triton().ok(triton().message_delete(message_));
  }

  Json read(Model* model) {
    const TritonApi& api = triton();
    const char* text = nullptr;
    size_t size = 0;
    const bool found = api.ok(api.model_config(model, 1, &message_)) &&
                       api.ok(api.message_to_json(message_, &text, &size));
    return found ? Json(std::string_view(text, size)) : Json();
  }

 private:
  Message* message_ = nullptr;
};

// Returns an error only for a config that must not load. Any other trouble leaves `settings`
// inactive, and the model is served as if it had no strategy.
inline Error* read_settings(Model* model, Settings& settings) {
  const TritonApi& api = triton();
  if (api.missing) {
    warn_that_it_is_off("this server lacks ", api.missing);
    return nullptr;
  }
  Config owner;
  const Json config = owner.read(model);
  int kind = 0;
  const char* folder = nullptr;
  uint64_t version = 0;
  if (!config.exists() || !api.ok(api.model_repository(model, &kind, &folder)) ||
      !api.ok(api.model_version(model, &version))) {
    warn_that_it_is_off("the server did not describe the model");
    return nullptr;
  }
  const Json parameters = config["parameters"];
  if (!parameters["TRITON_BATCH_STRATEGY_PATH"].exists() && !wants_the_strategy(folder, version)) {
    return nullptr;
  }
  if (const Json budget = parameters["max_list_elements"]; budget.exists()) {
    const std::string_view text = budget["string_value"].unquoted();
    settings.max_list_elements = parse_budget(text);
    if (settings.max_list_elements == 0) return malformed_budget(text);
  }
  const std::string_view levels = config["dynamic_batching"]["priority_levels"].unquoted();
  settings.has_levels = !levels.empty() && levels != "0";
  settings.active = true;
  return nullptr;
}

}  // namespace tritonbatch::strategy
