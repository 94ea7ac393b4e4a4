// Allocates result arrays, and fills them with the host kernel.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <deque>

#include "host_kernel.hpp"
#include "view.hpp"

namespace tb {

constexpr int64_t kAlignment = 64;
// Smaller buffers are served as fast by malloc, and smaller copies end before a GIL hand-over does.
constexpr int64_t kLargeBytes = 256 << 10;
constexpr int64_t kPoolBytes = 256 << 20;

// Only advice: it means fewer faults and TLB misses where the system follows it.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skip = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (bytes < skip + kHugePage) return;
  madvise(static_cast<uint8_t*>(data) + skip, (bytes - skip) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

// Saves the page faults of large fresh buffers. A buffer comes back only when the last array or
// tensor that shares it is gone, so nothing still held is ever overwritten. The GIL guards it.
class Pool {
 public:
  struct Buffer {
    void* data;
    int64_t bytes;
  };

  static Pool& instance() {
    static Pool* pool = new Pool;  // never destroyed: arrays may outlive static destructors
    return *pool;
  }

  Buffer take(int64_t bytes) {
    for (auto it = idle_.rbegin(); it != idle_.rend(); ++it) {
      if (it->bytes < bytes || it->bytes - bytes > bytes / 4) continue;
      const Buffer found = *it;
      idle_.erase(std::next(it).base());
      idle_bytes_ -= found.bytes;
      return found;
    }
    bytes = plus(bytes, bytes / 8) / kAlignment * kAlignment;  // headroom for the next batch
    void* data = std::aligned_alloc(kAlignment, bytes);
    if (!data) throw std::bad_alloc();
    advise_huge_pages(data, bytes);
    return {data, bytes};
  }

  void give_back(Buffer buffer) {
    idle_.push_back(buffer);
    idle_bytes_ += buffer.bytes;
    while (idle_bytes_ > kPoolBytes || idle_.size() > kMostIdle) {
      std::free(idle_.front().data);
      idle_bytes_ -= idle_.front().bytes;
      idle_.pop_front();
    }
  }

 private:
  static constexpr size_t kMostIdle = 64;
  std::deque<Buffer> idle_;
  int64_t idle_bytes_ = 0;
};

inline py::array new_array(const py::dtype& dtype, const Shape& shape) {
  const int64_t bytes = volume(shape, dtype.itemsize());
  // NumPy computes strides even for an empty array, so they must not overflow either.
  int64_t reach = dtype.itemsize();
  for (const int64_t size : shape) reach = times(reach, std::max<int64_t>(size, 1));
  if (bytes < kLargeBytes || dtype.kind() == 'O') return py::array(dtype, shape);
  auto* buffer = new Pool::Buffer(Pool::instance().take(bytes));
  const py::capsule owner(buffer, [](void* held) {
    const std::unique_ptr<Pool::Buffer> done(static_cast<Pool::Buffer*>(held));
    Pool::instance().give_back(*done);
  });
  return py::array(dtype, shape, buffer->data, owner);
}

inline uint8_t* bytes_of(py::array& array) { return static_cast<uint8_t*>(array.mutable_data()); }

// The most threads that one large copy may use.
inline std::atomic<int64_t> copy_threads{1};

// Runs the host kernel. A table of Python objects needs the GIL throughout.
inline void run(const Table& table, bool objects = false) {
  if (objects || table.bytes < kLargeBytes) return write_table(table, 1);
  const py::gil_scoped_release released;
  write_table(table, copy_threads);
}

// Takes a reference to each object whose pointer the kernel copied into a new array.
inline void adopt_objects(py::array& array) {
  auto** items = static_cast<PyObject**>(array.mutable_data());
  for (py::ssize_t i = 0, size = array.size(); i < size; ++i) Py_XINCREF(items[i]);
}

}  // namespace tb
