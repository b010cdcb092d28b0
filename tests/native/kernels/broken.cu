// Kernels with one fault each. Their array holds the numbers from 0 to 1023.
#include "entry.h"

template <int kCount>
struct Numbers {
  int at[kCount];
};

__global__ void store_at(int* x, int index) { x[index] = 0; }
ENTRY(global_overrun, store_at, 1, 1, 1024)
ENTRY(global_underrun, store_at, 1, 1, -1)
ENTRY(empty_grid, store_at, 0, 1, 0)
ENTRY(tall_grid, store_at, dim3(1, 65536), 1, 0)

__global__ void load_vector(int* x, int index) {
  const int4 four = *reinterpret_cast<int4*>(x + index);
  x[0] = four.x + four.y + four.z + four.w;
}
ENTRY(global_misaligned, load_vector, 1, 1, 2)

__global__ void load_shared(int* x, int byte) {
  __shared__ int first[64], second[64];
  first[threadIdx.x] = second[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] =
      *reinterpret_cast<int*>(reinterpret_cast<char*>(first) + byte) + second[x[99] % 64];
}
ENTRY(shared_overrun, load_shared, 1, 64, 256)
ENTRY(shared_misaligned, load_shared, 1, 64, 2)

__global__ void load_local(int* x) {
  int own[16];
  for (int i = 0; i < 16; ++i) own[i] = x[i];
  x[0] = own[x[16]];
}
ENTRY(local_overrun, load_local, 1, 1)

template <int kCount>
__global__ void load_parameter(int* x, const __grid_constant__ Numbers<kCount> numbers) {
  x[0] = numbers.at[x[16]];
}
ENTRY(parameter_overrun, load_parameter<16>, 1, 1, {})
ENTRY(large_parameters, load_parameter<1023>, 1, 1, {})

__global__ void __launch_bounds__(64) bounded(int* x) { x[threadIdx.x] = 0; }
ENTRY(large_block, bounded, 1, 65)

enum Sync { kNone, kShuffle, kWarp, kBlock };

__device__ void meet(Sync sync) {
  if (sync == kShuffle) __shfl_sync(~0u, 0, 0);
  if (sync == kWarp) __syncwarp();
  if (sync == kBlock) __syncthreads();
}

// Each thread writes its cell, reads a neighbour's, and writes its own again.
__global__ void exchange(int* x, int distance, Sync after_write, Sync after_read) {
  volatile __shared__ int cells[64];
  cells[threadIdx.x] = x[threadIdx.x];
  meet(after_write);
  x[threadIdx.x] = cells[threadIdx.x ^ distance];
  meet(after_read);
  cells[threadIdx.x] = 0;
}
ENTRY(no_barrier_after_write, exchange, 1, 64, 32, kNone, kBlock)
ENTRY(no_barrier_after_read, exchange, 1, 64, 32, kBlock, kNone)
ENTRY(no_barrier_in_warp, exchange, 1, 64, 1, kWarp, kNone)
ENTRY(shuffle_for_barrier, exchange, 1, 64, 1, kShuffle, kWarp)
ENTRY(warp_barrier_across_warps, exchange, 1, 64, 32, kWarp, kBlock)

__global__ void write_together(int* x) {
  volatile __shared__ int cell;
  cell = x[threadIdx.x];
}
ENTRY(two_writers, write_together, 1, 2)

__global__ void skip_barrier(int* x) {
  if (threadIdx.x < 32) __syncthreads();
  x[threadIdx.x] = 0;
  __syncthreads();
}
ENTRY(divergent_barrier, skip_barrier, 1, 64)

__global__ void skip_shuffle(int* x) {
  if (threadIdx.x < 16) x[threadIdx.x] = __shfl_sync(~0u, x[threadIdx.x], 0);
  __syncthreads();
}
ENTRY(divergent_shuffle, skip_shuffle, 1, 32)
