// Losses into slopes, by one block, so that a step needs one launch for it and no wait.
#include "cuda/kernels.h"
#include "cuda/reduce.h"

namespace zogx::cuda {
namespace {

struct Block {
  static ZOGX_INLINE void wait() {
#ifdef __CUDA_ARCH__
    __syncthreads();
#endif
  }

  template <class Body>
  static ZOGX_INLINE void each([[maybe_unused]] int64_t count, [[maybe_unused]] const Body& body) {
#ifdef __CUDA_ARCH__
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) body(i);
#endif
    wait();
  }

  // A bitonic network.
  static ZOGX_INLINE void sort(double* values, int64_t size) {
    for (int64_t run = 2; run <= size; run *= 2) {
      for (int64_t gap = run / 2; gap > 0; gap /= 2) {
        each(size / 2, [=](int64_t pair) {
          const int64_t low = 2 * pair - (pair & (gap - 1));
          const double a = values[low], b = values[low + gap];
          if (low & run ? a < b : b < a) {
            values[low] = b;
            values[low + gap] = a;
          }
        });
      }
    }
  }
};

__global__ void __launch_bounds__(kMostThreads, 1)
    weighing_kernel(const __grid_constant__ WeighingJob job) {
  Weighing<Block>(job).run();
}

}  // namespace

void launch_weighing(const WeighingJob& job, cudaStream_t stream) {
  const int threads = int(smaller(ceil_div(job.members(), 32) * 32, kMostThreads));
  weighing_kernel<<<1, threads, 0, stream>>>(job);
}

}  // namespace zogx::cuda
