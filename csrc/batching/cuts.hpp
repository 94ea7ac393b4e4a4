// Chooses where to cut size-sorted rows into model calls. It knows shapes and costs, no tensors.
#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "table.hpp"

namespace tb {

// How one input's size follows from a row's variable sizes.
struct Extent {
  double fixed;  // elements per position of the variable axes
  int axes;      // how many of the row's variable sizes are this input's
  double bytes;  // bytes per position, the mask's included
  bool packed;
  bool limited;  // whether the limit on elements applies, which it does not to state
};

// Budgets for one call, counting padding and filler rows.
struct Limits {
  double rows, elements, bytes;
  Shape allowed_rows, allowed_lengths;
};

// What a call costs; see `Cost` in tritonbatch/_schedule/cost.py.
struct Cost {
  double fixed, linear, quadratic, crowding;
  bool padding_is_free;
};

// The size of one call. Doubles cannot overflow, and are exact as far as any budget reaches.
struct Load {
  double rows = 0, elements = 0, largest = 0, bytes = 0, real = 0;

  double seconds(const Cost& cost) const {
    const double paid = cost.padding_is_free ? real : elements;
    return cost.fixed + paid * (cost.linear + paid * (cost.quadratic / rows + cost.crowding));
  }
  // How much of the tighter of the two budgets for memory the call takes.
  double share(const Limits& limits) const {
    return std::max(largest / limits.elements, bytes / limits.bytes);
  }
  bool within(const Limits& limits) const {
    return rows <= limits.rows && largest <= limits.elements && bytes <= limits.bytes;
  }
};

struct Item {
  int64_t rows;
  const int64_t* size;
};

using Span = std::array<int64_t, 3>;  // item, first row, end row
// A call's items in ascending order, with their first rows and their end rows.
using Call = std::array<Shape, 3>;

class Cutter {
 public:
  Cutter(std::vector<Extent> extents, Limits limits)
      : extents_(std::move(extents)), limits_(std::move(limits)) {
    for (const Extent& extent : extents_) axes_ += extent.axes;
  }

  size_t axes() const { return axes_; }
  const Limits& limits() const { return limits_; }

  // The load of one call that holds all the items.
  Load load(const std::vector<Item>& items) const {
    Group all(axes_);
    for (const Item& item : items) add(all, item.size, item.rows);
    return load(all);
  }

  // The cheapest calls, in the order of their first items, and their total cost. The result is
  // exact up to kExactRows rows. `most_elements` and `most_seconds` are soft limits: a call of the
  // least possible number of rows may exceed them.
  std::pair<std::vector<Call>, double> cut(const std::vector<Item>& items, const Cost& cost,
                                           double most_elements, double most_seconds) const {
    const auto fits = [&](const Group& group, const Load& size) {
      if (group.rows == 1) return true;
      const bool smallest = !limits_.allowed_rows.empty() && size.rows == limits_.allowed_rows[0];
      return size.within(limits_) &&
             (smallest || (size.elements <= most_elements && size.seconds(cost) <= most_seconds));
    };
    const std::vector<Span> rows = sorted_rows(items);
    const std::vector<size_t> points = cut_points(items, rows, fits);
    const size_t count = points.size() - 1;
    std::vector<Group> runs(count, Group(axes_));
    for (size_t i = 0; i < count; ++i) {
      for (size_t row = points[i]; row < points[i + 1]; ++row)
        add(runs[i], items[rows[row][0]].size);
    }
    // best[i] is the least cost of the runs from i on, and next[i] is where its first call ends.
    std::vector<double> best(count + 1, 0);
    std::vector<size_t> next(count + 1, count);
    Group group(axes_);
    for (size_t i = count; i-- > 0;) {
      best[i] = std::numeric_limits<double>::infinity();
      group = runs[i];
      for (size_t j = i + 1;; group.merge(runs[j++])) {
        const Load size = load(group);
        if (j > i + 1 && !fits(group, size)) break;
        // Among equal costs, keep requests whole and fill the earlier calls.
        const bool inside_item = j < count && rows[points[j]][1] > 0;
        const double total = size.seconds(cost) * (inside_item ? 1 + 1e-9 : 1) + best[j];
        if (total <= best[i] * (1 + 1e-13)) best[i] = total, next[i] = j;
        if (j == count) break;
      }
    }
    std::vector<Call> calls;
    for (size_t i = 0; i < count; i = next[i]) {
      std::vector<Span> spans;
      for (size_t row = points[i]; row < points[next[i]]; ++row) {
        if (spans.empty() || spans.back()[0] != rows[row][0]) spans.push_back(rows[row]);
        spans.back()[2] = rows[row][2];
      }
      std::sort(spans.begin(), spans.end());
      Call& call = calls.emplace_back();
      for (const Span& span : spans) {
        for (int k = 0; k < 3; ++k) call[k].push_back(span[k]);
      }
    }
    std::sort(calls.begin(), calls.end());
    return {std::move(calls), best[0]};
  }

 private:
  static constexpr size_t kExactRows = 128;

  struct Group {
    int64_t rows = 0;
    double real = 0;
    std::vector<double> longest, total;

    explicit Group(size_t axes) : longest(axes), total(axes) {}
    void merge(const Group& other) {
      rows += other.rows;
      real += other.real;
      for (size_t k = 0; k < longest.size(); ++k) {
        longest[k] = std::max(longest[k], other.longest[k]);
        total[k] += other.total[k];
      }
    }
  };

  double width(const int64_t* size) const {
    double elements = 0;
    for (const Extent& extent : extents_) {
      double product = extent.fixed;
      for (int k = 0; k < extent.axes; ++k) product *= static_cast<double>(*size++);
      elements += product;
    }
    return elements;
  }

  void add(Group& group, const int64_t* size, int64_t rows = 1) const {
    group.rows = plus(group.rows, rows);
    group.real += width(size) * rows;
    for (size_t k = 0; k < axes_; ++k) {
      const auto padded = static_cast<double>(round_up(limits_.allowed_lengths, size[k]));
      group.longest[k] = std::max(group.longest[k], padded);
      group.total[k] += static_cast<double>(size[k]) * rows;
    }
  }

  Load load(const Group& group) const {
    Load size;
    size.rows = static_cast<double>(round_up(limits_.allowed_rows, group.rows));
    size.real = group.real;
    size_t axis = 0;
    for (const Extent& extent : extents_) {
      double positions = size.rows;
      for (int k = 0; k < extent.axes; ++k, ++axis) {
        if (!extent.packed) {
          positions *= group.longest[axis];
          continue;
        }
        // Filler copies the row that is shortest on the first axis. On others it may be the
        // longest.
        const double filler = axis == 0 ? group.total[axis] / group.rows : group.longest[axis];
        positions = group.total[axis] + (size.rows - group.rows) * filler;
      }
      size.elements += positions * extent.fixed;
      if (extent.limited) size.largest = std::max(size.largest, positions * extent.fixed);
      size.bytes += positions * extent.bytes;
    }
    return size;
  }

  std::vector<Span> sorted_rows(const std::vector<Item>& items) const {
    std::vector<std::pair<double, int64_t>> order;
    order.reserve(items.size());
    for (const Item& item : items) order.emplace_back(width(item.size), order.size());
    std::stable_sort(order.begin(), order.end(), [&](const auto& a, const auto& b) {
      if (a.first != b.first) return a.first < b.first;
      const int64_t *x = items[a.second].size, *y = items[b.second].size;
      return std::lexicographical_compare(x, x + axes_, y, y + axes_);
    });
    std::vector<Span> rows;
    rows.reserve(items.size());
    for (const auto& entry : order) {
      const int64_t item = entry.second;
      for (int64_t row = 0; row < items[item].rows; ++row) rows.push_back({item, row, row + 1});
    }
    return rows;
  }

  // Where a call may end. For many rows that is only where the size has grown by a step, or where
  // a budget forces a cut. The number of steps is bounded, so the search is linear in the rows.
  template <class Fits>
  std::vector<size_t> cut_points(const std::vector<Item>& items, const std::vector<Span>& rows,
                                 Fits fits) const {
    const auto size_of = [&](size_t row) { return items[rows[row][0]].size; };
    std::vector<size_t> points{0};
    if (rows.empty()) return points;
    const double spread = (1 + width(size_of(rows.size() - 1))) / (1 + width(size_of(0)));
    const double step = std::pow(spread, 1.0 / kExactRows);
    double floor = 1 + width(size_of(0));
    Group group(axes_);
    add(group, size_of(0));
    for (size_t row = 1; row < rows.size(); ++row) {
      add(group, size_of(row));
      const bool forced = !fits(group, load(group));
      const bool grown = 1 + width(size_of(row)) > floor * step;
      if (forced) add(group = Group(axes_), size_of(row));
      if (grown) floor = 1 + width(size_of(row));
      if (forced || grown || rows.size() <= kExactRows) points.push_back(row);
    }
    points.push_back(rows.size());
    return points;
  }

  std::vector<Extent> extents_;
  Limits limits_;
  size_t axes_ = 0;
};

}  // namespace tb
