// Lays a whole call out in one buffer that crosses to the device in one copy.
//
//   sent:    tensors padded on the host | lengths, offsets | real bytes of the others | table
//   behind:  tensors that the device kernel pads, from those bytes or from rows already there
#pragma once

#include "collate.hpp"

namespace tb {

class Stage {
 public:
  // Tensors on `device_type` are read where they are. Host rows are padded on the device if that
  // spares the copy at least `least_saving` bytes and half its size; a negative value forbids it.
  Stage(const std::vector<Field>& fields, const py::list& requests, int64_t max_bytes,
        int32_t device_type, int64_t least_saving)
      : device_type_(device_type), columns_(gather(fields, requests, viewer_, max_bytes)) {
    int64_t blocks = 0, axes = 0;
    for (const Column& column : columns_) {
      if (column.field->kind == 'O') throw py::type_error("BYTES cannot go to a device");
      Place& place = places_.emplace_back();
      int64_t real = 0;
      for (const View& view : column.views) {
        if (resident(view)) {
          place.on_device = true;
        } else if (view.on_host()) {
          real = plus(real, compact_bytes(view));
        } else {
          throw py::type_error("a tensor is on another kind of device");
        }
      }
      const int64_t saving = plus(column.data_bytes(), column.mask_bytes()) - real;
      place.on_device |= least_saving >= 0 && saving >= std::max(least_saving, real);
      place.lengths = reserve(column.lengths_bytes());
      place.offsets = reserve(column.offsets_bytes());
      if (!place.on_device) {
        reserve_padded(column, place);
        continue;
      }
      place.compact = reserve(real);
      const int64_t added = static_cast<int64_t>(column.views.size()) * (1 + column.field->mask);
      blocks += added;
      axes += added * (column.field->rank() + 1);
    }
    blocks_at_ = reserve(times(blocks, sizeof(Block)));
    axes_at_ = reserve(times(axes, sizeof(Axis)));
    sent_bytes = total_bytes;
    for (size_t i = 0; i < columns_.size(); ++i) {
      if (places_[i].on_device) reserve_padded(columns_[i], places_[i]);
    }
  }

  int64_t sent_bytes = 0, total_bytes = 0;

  // `(offset, shape)` of each tensor, in the order of `collate`.
  py::list tensors() const {
    py::list found;
    for (size_t i = 0; i < columns_.size(); ++i) {
      const Column& column = columns_[i];
      const Place& place = places_[i];
      found.append(py::make_tuple(place.data, column.data_shape));
      if (column.field->mask) found.append(py::make_tuple(place.mask, column.mask_shape));
      if (column.field->lengths) found.append(py::make_tuple(place.lengths, column.lengths_shape));
      if (column.field->packed)
        found.append(py::make_tuple(place.offsets, Shape{column.padded[0] + 1}));
    }
    return found;
  }

  py::list shapes() const {
    py::list found;
    for (const Column& column : columns_) found.append(column.shapes());
    return found;
  }

  // Fills the host buffer for a device buffer at `address`. Returns the arguments of the device
  // kernel, or None if it has nothing to do.
  py::object write(py::array_t<uint8_t, py::array::c_style> buffer, uintptr_t address) const {
    uint8_t* host = buffer.mutable_data();
    if (buffer.size() < sent_bytes || reinterpret_cast<uintptr_t>(host) % 16 || address % 16) {
      throw py::value_error("the staging buffers are too small or misaligned");
    }
    auto* device = reinterpret_cast<uint8_t*>(address);
    Table here, there;
    for (size_t i = 0; i < columns_.size(); ++i) {
      Column column = columns_[i];
      const Place& place = places_[i];
      if (column.field->lengths) column.write_lengths(host + place.lengths);
      if (column.field->packed) column.write_offsets(host + place.offsets);
      int64_t at = place.compact;
      for (View& view : column.views) {
        if (!place.on_device || resident(view)) continue;
        here.add(view, host + at, view.shape);
        view.data = device + at;
        view.strides = nullptr;
        at += compact_bytes(view);
      }
      Table& table = place.on_device ? there : here;
      uint8_t* base = place.on_device ? device : host;
      column.add_data(table, base + place.data);
      if (column.field->mask) column.add_mask(table, base + place.mask);
    }
    run(here);
    if (there.blocks.empty()) return py::none();
    std::memcpy(host + blocks_at_, there.blocks.data(), there.blocks.size() * sizeof(Block));
    std::memcpy(host + axes_at_, there.axes.data(), there.axes.size() * sizeof(Axis));
    int64_t largest = 0;
    for (const Block& block : there.blocks) largest = std::max(largest, block.bytes);
    return py::make_tuple(address + blocks_at_, there.blocks.size(), address + axes_at_, largest);
  }

 private:
  struct Place {
    bool on_device = false;
    int64_t data = 0, mask = 0, lengths = 0, offsets = 0, compact = 0;
  };

  static int64_t aligned(int64_t bytes, int64_t to) { return plus(bytes, to - 1) / to * to; }

  static int64_t compact_bytes(const View& view) {
    return aligned(volume(view.shape, view.rank, view.itemsize), 16);
  }

  bool resident(const View& view) const { return view.device_type == device_type_; }

  // 256 bytes is the alignment of cudaMalloc, which libraries on the device may count on.
  int64_t reserve(int64_t bytes) {
    const int64_t at = total_bytes;
    total_bytes = plus(at, aligned(bytes, 256));
    return at;
  }

  void reserve_padded(const Column& column, Place& place) {
    place.data = reserve(column.data_bytes());
    place.mask = reserve(column.mask_bytes());
  }

  int32_t device_type_;
  Viewer viewer_;
  std::vector<Column> columns_;
  std::vector<Place> places_;
  int64_t blocks_at_ = 0, axes_at_ = 0;
};

}  // namespace tb
