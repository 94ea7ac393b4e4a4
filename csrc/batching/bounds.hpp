// Finds a value outside an input's bounds.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "view.hpp"

namespace tb {

inline double from_half(uint16_t bits) {
  const int exponent = (bits >> 10) & 31, fraction = bits & 1023;
  const double size = exponent == 0   ? std::ldexp(fraction, -24)
                      : exponent < 31 ? std::ldexp(fraction + 1024, exponent - 25)
                      : fraction      ? std::numeric_limits<double>::quiet_NaN()
                                      : std::numeric_limits<double>::infinity();
  return bits >> 15 ? -size : size;
}

inline double from_bfloat(uint16_t bits) {
  const uint32_t wide = static_cast<uint32_t>(bits) << 16;
  float value;
  std::memcpy(&value, &wide, sizeof value);
  return value;
}

struct Bounds {
  py::object low, high;  // numbers that the input's type can hold

  // The first value outside the bounds, NaN included, or a null object.
  py::object outlier(const View& view) const {
    if (is_empty(view.shape, view.rank)) return {};
    const int64_t size = view.itemsize;
    if (view.kind == kBfloatKind) return scan<uint16_t, double>(view, from_bfloat);
    if (view.kind == 'f') {
      if (size == 2) return scan<uint16_t, double>(view, from_half);
      return size == 4 ? scan<float, double>(view) : scan<double, double>(view);
    }
    if (view.kind == 'i') {
      if (size <= 2) return size == 1 ? scan<int8_t, int64_t>(view) : scan<int16_t, int64_t>(view);
      return size == 4 ? scan<int32_t, int64_t>(view) : scan<int64_t, int64_t>(view);
    }
    if (size <= 2)
      return size == 1 ? scan<uint8_t, uint64_t>(view) : scan<uint16_t, uint64_t>(view);
    return size == 4 ? scan<uint32_t, uint64_t>(view) : scan<uint64_t, uint64_t>(view);
  }

 private:
  template <class Stored, class Wide>
  py::object scan(const View& view) const {
    return scan<Stored, Wide>(view, [](Stored value) { return static_cast<Wide>(value); });
  }

  template <class Stored, class Wide, class Widen>
  py::object scan(const View& view, Widen widen) const {
    const Wide least = low.cast<Wide>(), most = high.cast<Wide>();
    Wide value{};
    const auto inside = [&](const auto& self, const uint8_t* data, int axis) -> bool {
      for (int64_t i = 0; i < view.shape[axis]; ++i) {
        const uint8_t* entry = data + i * view.strides[axis];
        if (axis + 1 < view.rank) {
          if (!self(self, entry, axis + 1)) return false;
          continue;
        }
        Stored stored;
        std::memcpy(&stored, entry, sizeof stored);  // the source may be misaligned
        value = widen(stored);
        if (!(least <= value && value <= most)) return false;
      }
      return true;
    };
    return inside(inside, view.data, 0) ? py::object() : py::cast(value);
  }
};

}  // namespace tb
