// Stands in for Triton's objects, so that the strategy can run under the sanitizers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fake {

constexpr int kString = 0, kInteger = 1;

struct Error {
  int code;
  std::string text;
};

struct Model {
  std::string config;
  std::string folder;
};

struct Parameter {
  std::string name;
  int type;
  int64_t value;
};

using Shape = std::vector<int64_t>;

struct Request {
  std::vector<Shape> inputs;
  uint64_t priority = 1;
  std::vector<Parameter> parameters = {};
};

// Makes one call into the fake server go wrong, after letting `calls_before` others pass.
struct Fault {
  int calls_before = -1;
  bool throws = false;
};

extern thread_local Fault fault;
extern thread_local std::string log;

}  // namespace fake
