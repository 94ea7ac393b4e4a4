// A program: the recorded work of some layers, for any number of tokens.
//
// It is a list of stages. Each holds instructions, products that do not depend on each other, or
// one attention. Every place in it is checked as it is added, so running it checks nothing.
#pragma once

#include <optional>
#include <stdexcept>
#include <variant>
#include <vector>

#include "jobs.hpp"

namespace tb {

inline void require(bool holds, const char* expected) {
  if (!holds) throw std::invalid_argument(std::string("expected ") + expected);
}

// The spaces, by how long their values live. The tensors of a call follow them.
enum SpaceNumber : int32_t {
  kConstants,
  kScratch,  // Within one stage of instructions. Each thread has one row.
  kLocal,    // Between two attentions, so a thread can keep the rows of its tokens to itself.
  kShared,
  kFirstTensor,
};

struct Place {
  int32_t space, offset;
};

struct Product {
  Matrix matrix;
  Place values, result;
  std::optional<Place> shortcut;
  bool applies_relu;
};

struct AttentionStage {
  Attention settings;
  Place query, result;
  // Without these, it attends to the keys of another sequence, which are in the cache already.
  std::optional<Place> key, value;
  int64_t layer;  // Of the cache.
  int64_t bias;   // The number of one of the call's biases, or -1.
};

using Instructions = std::vector<Instruction>;
using Products = std::vector<Product>;
using Stage = std::variant<Instructions, Products, AttentionStage>;

class Program {
 public:
  // `widths` has the floats in a row of each space after the constants.
  Program(Kernels kernels, std::vector<float> constants, std::vector<int64_t> widths)
      : kernels(kernels), constants(std::move(constants)), widths(std::move(widths)) {
    this->widths.insert(this->widths.begin(), this->constants.size());
    require(this->widths.size() >= kFirstTensor, "a width for each space");
    for (const int64_t width : this->widths) require(width >= 0, "a width for each space");
  }

  void add(Instructions instructions) {
    for (const auto& [what, length, result, left, right] : instructions) {
      const bool narrows = what == Operator::kToBf16 || what == Operator::kToInt16;
      const bool takes_all = narrows || what == Operator::kSum;
      require(what >= Operator::kCopy && what <= Operator::kToInt16 && length > 0 &&
                  !(takes_all && left.step != 1) && !(narrows && length % 2),
              "a known operator on values that suit it");
      const int64_t made = narrows ? length / 2 + 2 * (what == Operator::kToInt16) : length;
      check_result({result.space, result.offset}, what == Operator::kSum ? 1 : made);
      for (const Operand& each : {left, right}) {
        check({each.space, each.offset}, 1);
        check({each.space, each.offset + (length - 1) * each.step}, 1);
      }
    }
    stages.emplace_back(std::move(instructions));
  }

  void add(Products products) {
    for (const auto& [matrix, values, result, shortcut, _] : products) {
      const bool is_narrowed = matrix.format >= Format::kBf16Only;
      const int64_t words = matrix.inputs / 2 + 2 * (matrix.format == Format::kInt8);
      check(values, is_narrowed ? words : matrix.inputs, kLocal);
      check(result, matrix.outputs, kLocal);
      if (shortcut) {
        check(*shortcut, matrix.outputs, kFirstTensor);
        require(result.space >= kFirstTensor && widths[shortcut->space] == widths[result.space],
                "a shortcut like the result");
      }
      weights += matrix.inputs * matrix.outputs;
    }
    stages.emplace_back(std::move(products));
  }

  void add(const AttentionStage& stage) {
    const Attention& each = stage.settings;
    require(each.size > 0 && each.key_heads > 0 && each.heads > 0 &&
                each.heads % each.key_heads == 0 && each.before >= 0 && each.after >= 0 &&
                each.chunk > 0 && stage.layer >= 0 && !stage.key == !stage.value,
            "attention whose settings agree");
    for (Place place : {stage.query, stage.result}) check(place, each.heads * each.size, kShared);
    for (const auto& place : {stage.key, stage.value}) {
      if (place) check(*place, each.key_heads * each.size, kShared);
    }
    stages.emplace_back(stage);
  }

  const Kernels kernels;
  std::vector<float> constants;
  std::vector<int64_t> widths;
  std::vector<Stage> stages;
  int64_t weights = 0;

 private:
  void check(Place place, int64_t length, int32_t first_space = kConstants) const {
    require(place.space >= first_space && place.space < static_cast<int64_t>(widths.size()) &&
                place.offset >= 0 && place.offset + length <= widths[place.space],
            "places within their spaces");
  }

  void check_result(Place place, int64_t length) const { check(place, length, kScratch); }
};

}  // namespace tb
