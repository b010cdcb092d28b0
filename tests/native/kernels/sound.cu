// Kernels that use what ordinary CUDA does. Their array holds the numbers from 0 to 1023.
#include "entry.h"

// Sums by halves, and threads leave as they run out of work.
__global__ void sum_in_block(int* x) {
  __shared__ int cells[1024];
  cells[threadIdx.x] = x[threadIdx.x];
  for (int half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x >= half) return;
    cells[threadIdx.x] += cells[threadIdx.x + half];
  }
  x[0] = cells[0];
}
ENTRY(block_sum, sum_in_block, 1, 1024)

__global__ void vote_in_block(int* x) {
  const int i = threadIdx.x;
  const int votes[] = {__syncthreads_count(i % 3 == 0), __syncthreads_or(i == 70),
                       __syncthreads_or(i == 100), __syncthreads_and(i < 100),
                       __syncthreads_and(i != 70)};
  if (i < 5) x[i] = votes[i];
}
ENTRY(block_votes, vote_in_block, 1, 100)

__global__ void use_warp(int* x) {
  __shared__ int cells[64];
  const int i = threadIdx.y * blockDim.x + threadIdx.x;
  for (int round = 0; round < x[1023] - 1020; ++round) {
    cells[i] = x[i];
    __syncwarp();
    x[i] = cells[i / 32 * 32 + (i + 1) % 32] + cells[i] - x[i];
    __syncwarp();
  }
  x[64 + i] = __shfl_xor_sync(~0u, i, 5);
  x[128 + i] = __shfl_sync(~0u, i, 11, 8);
  x[192 + i] = __shfl_up_sync(~0u, i, 2, 16);
  x[256 + i] = __shfl_down_sync(~0u, i, 2, 16);
  x[320 + i] =
      __ballot_sync(~0u, i % 32 < 3) + 8 * __any_sync(~0u, i == 40) + 16 * __all_sync(~0u, i != 40);
}
ENTRY(warps, use_warp, 1, dim3(16, 4))

struct Five {
  int at[5];
};
__constant__ int constants[3] = {100, -200, 300};
__device__ int globals[3] = {1000, 2000, 3000};

__device__ __noinline__ Five add_to(Five five, const int* anywhere, int index) {
  five.at[index] += anywhere[index];
  return five;
}

__global__ void use_spaces(int* x, char small, const __grid_constant__ Five five, double wide) {
  __shared__ int shared[3];
  int local[3];
  for (int i = 0; i < 3; ++i) shared[i] = 10 * x[i], local[i] = 20 * x[i];
  const int* const spaces[] = {x, shared, local, constants, globals, five.at};
  for (int i = 0; i < x[6]; ++i) x[10 + i] = add_to(five, spaces[i], x[1]).at[x[1]];
  x[16] = small + int(wide);
}
ENTRY(spaces, use_spaces, 1, 1, -3, Five{{5, 6, 7, 8, 9}}, 40.5)

// Only the first block writes what all read.
__global__ void read_unwritten(int* x) {
  volatile __shared__ int cell;
  if (blockIdx.x == 0) cell = 7;
  x[blockIdx.x] = cell;
}
ENTRY(unwritten, read_unwritten, 64, 1)

__global__ void record_order(int* x) { x[1 + x[0]++] = blockIdx.x * blockDim.x + threadIdx.x; }
ENTRY(order, record_order, 30, 8)

extern "C" __attribute__((visibility("default"))) const char* describe(int* x) {
  cudaFuncAttributes attributes;
  cudaDeviceGetAttribute(x, cudaDevAttrMultiProcessorCount, 0);
  cudaDeviceGetAttribute(x + 1, cudaDevAttrComputeCapabilityMajor, 0);
  cudaDeviceGetAttribute(x + 2, cudaDevAttrComputeCapabilityMinor, 0);
  cudaDriverGetVersion(x + 3);
  x[4] = cudaSetDevice(0);
  x[5] = cudaFuncGetAttributes(&attributes, record_order);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
