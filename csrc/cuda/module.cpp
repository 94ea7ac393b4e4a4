// Python binding of the device kernel: tritonbatch._device_kernel.
#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace tb {
const char* launch(uintptr_t blocks, int64_t count, uintptr_t axes, int64_t largest_bytes,
                   uintptr_t stream);
}

PYBIND11_MODULE(_device_kernel, module) {
  using namespace pybind11::literals;
  module.def(
      "launch",
      [](uintptr_t blocks, int64_t count, uintptr_t axes, int64_t largest_bytes, uintptr_t stream) {
        if (const char* problem = tb::launch(blocks, count, axes, largest_bytes, stream)) {
          throw std::runtime_error(std::string("CUDA error: ") + problem);
        }
      },
      "blocks"_a, "count"_a, "axes"_a, "largest_bytes"_a, "stream"_a);
}
