// The one operation behind collate and split: copy a strided source into a dense, padded place.
// These records are plain data, read by both the host and the device kernel.
#pragma once

#include <cstdint>

namespace tb {

// `count` real entries, `stride` bytes apart in the source, become `padded` dense entries.
struct Axis {
  int64_t count;
  int64_t padded;
  int64_t stride;
};

// One request's share of one tensor. Its axes lie in a separate array, innermost first, so that
// rank is unlimited. The innermost axis counts bytes and is contiguous in the source.
struct Block {
  const uint8_t* source;  // null: every real byte is 1, which is how masks are written
  uint8_t* target;        // aligned to the element size, so `pad` is in phase with the address
  int64_t bytes;          // size of the target
  uint64_t pad;           // the pad element, repeated to fill eight bytes
  int64_t first_axis;
  int32_t rank;
  int32_t left;  // whether padding comes before the data
};

}  // namespace tb
