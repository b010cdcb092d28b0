#include <cuda_runtime.h>

#include "cuda/launch.h"
#include "cuda/points.h"
#include "cuda/sums.h"

namespace zogx::cuda {
namespace {

// __grid_constant__ lets the bodies index the table where it lies, without a copy for each thread.
template <class T, class D>
__global__ void __launch_bounds__(kThreads, 1) points_kernel(const __grid_constant__ Table table) {
  points<T, D>(table, blockIdx.x, threadIdx.x);
}

template <class T, class D>
__global__ void __launch_bounds__(kThreads, 1) sums_kernel(const __grid_constant__ Table table) {
  sums<T, D>(table, blockIdx.x, threadIdx.x);
}

template <class T, class D>
__global__ void __launch_bounds__(kThreads, 1)
    shared_sums_kernel(const __grid_constant__ Table table) {
  __shared__ SharedMemory<Compute<T>> shared;
  const SharedSums<T, D> block(table, shared, blockIdx.x);
  for (int64_t phase = 0; phase < block.phases(); ++phase) {
    block.run(phase, threadIdx.x);
    __syncthreads();
  }
}

template <class T, class D>
const char* launch_all(const Job& job, const Batch& batch, cudaStream_t stream) {
  cudaError_t error = cudaSuccess;
  const bool fits = plan(job, batch, sizeof(T), [&](Kernel kernel, const Table& table) {
    if (error != cudaSuccess) return;
    switch (kernel) {
      case Kernel::kPoints:
        points_kernel<T, D><<<table.blocks(), kThreads, 0, stream>>>(table);
        break;
      case Kernel::kSums:
        sums_kernel<T, D><<<table.blocks(), kThreads, 0, stream>>>(table);
        break;
      case Kernel::kSharedSums:
        shared_sums_kernel<T, D><<<table.blocks(), kThreads, 0, stream>>>(table);
        break;
    }
    error = cudaGetLastError();
  });
  if (!fits) return "a tensor needs more blocks than a grid can have";
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace
}  // namespace zogx::cuda

const char* zogx_cuda_launch(const zogx::Job& job, const zogx::Batch& batch, int device,
                             void* stream) {
  // This library has its own copy of the runtime, and the thread may have no context yet. The
  // caller holds torch's guard for the same device, which undoes this.
  if (const cudaError_t error = cudaSetDevice(device); error != cudaSuccess) {
    cudaGetLastError();  // so that the next launch does not report it again
    return cudaGetErrorString(error);
  }
  const char* problem = nullptr;
  zogx::with_dtype(batch.dtype, [&](auto type) {
    zogx::with_source(job, [&](auto source) {
      problem = zogx::cuda::launch_all<decltype(type), decltype(source)>(
          job, batch, static_cast<cudaStream_t>(stream));
    });
  });
  return problem;
}
