// Launches the device kernel. It links the CUDA runtime statically, so it loads with no driver.
#include <cuda_runtime.h>

#include "device_kernel.hpp"

namespace tb {

__global__ void __launch_bounds__(kThreadsPerGroup)
    pad_blocks(const Block* __restrict__ blocks, int64_t count, const Axis* __restrict__ axes) {
  const int64_t thread = static_cast<int64_t>(blockIdx.x) * kThreadsPerGroup + threadIdx.x;
  pad_thread(blocks, count, axes, {gridDim.x, gridDim.y}, blockIdx.y, thread);
}

// Returns null, or what went wrong. The caller has made the device current.
const char* launch(uintptr_t blocks, int64_t count, uintptr_t axes, int64_t largest_bytes,
                   uintptr_t stream) {
  const Grid grid = grid_for(count, largest_bytes);
  const dim3 shape(static_cast<unsigned>(grid.groups), static_cast<unsigned>(grid.rows));
  pad_blocks<<<shape, kThreadsPerGroup, 0, reinterpret_cast<cudaStream_t>(stream)>>>(
      reinterpret_cast<const Block*>(blocks), count, reinterpret_cast<const Axis*>(axes));
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace tb
