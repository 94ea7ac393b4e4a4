// One set of kernels. The build compiles this file for each instruction set, and names the
// function.
#include "attention.hpp"
#include "elementwise.hpp"
#include "products.hpp"

tb::Kernels tb::TB_KERNELS(bool has_dots) {
  return {has_dots ? multiply<(kLanes > 4)> : multiply<false>, apply, attend, kWideTile};
}
