// The backward pass of zero_order: the directions' weights, and their sums row by row.
#include "cuda/finish.h"
#include "cuda/kernels.h"
#include "cuda/place.h"
#include "cuda/reduce.h"

namespace zogx::cuda {
namespace {

// A block for each span of each weight.
template <class T>
__global__ void __launch_bounds__(kMostThreads)
    slopes_kernel(const __grid_constant__ SlopesJob job) {
  const uint32_t spans = uint32_t(job.spans()), rows = uint32_t(job.rows),
                 weight = blockIdx.x / spans;
  const auto row = job.row<T>(weight / rows, weight % rows, blockIdx.x % spans);
  double sum = 0;
#pragma unroll 4
  for (int64_t j = threadIdx.x; j < row.size; j += blockDim.x)
    sum += job.term(row.incoming[j], row.difference(j));
  sum = block_sum(sum);
  if (threadIdx.x == 0) job.weights[blockIdx.x] = job.weight(row, sum);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    row_sums_kernel(const __grid_constant__ Table<SumsJob> table) {
  using C = Compute<T>;
  const SumsJob& job = table.job;
  const Share share = table.share();
  const Piece& piece = share.piece;
  const Place place(piece, int64_t(share.block) * kThreads + threadIdx.x);
  if (place.start >= piece.size) return;
  const uint64_t key = job.noise.seed.get();
  const int64_t samples = job.noise.samples;

  const uint64_t element = piece.first + place.start;
  int64_t row = element / uint64_t(job.row_size), column = element - row * job.row_size;
  const Eight<int64_t> rows = group_of([&](int) {
    const int64_t found = smaller(row, job.rows - 1);  // the group may reach past the tensor
    if (++column == job.row_size) {
      column = 0;
      ++row;
    }
    return found;
  });

  Eight<C> total{};
#pragma unroll 1
  for (int64_t begin = 0; begin < samples; begin += kSampleBlock) {
    Eight<C> sum{};
#pragma unroll 1
    for (int64_t k = begin; k < smaller(begin + kSampleBlock, samples); ++k) {
      const Eight<float> z = draw_group(job.noise, key, k, piece, place);
      sum = group_of([&](int i) {
        return fused(C(job.weight(k * job.rows + rows.at[i])), C(z.at[i]), sum.at[i]);
      });
    }
    total = begin ? total + sum : sum;
  }

  T* out = static_cast<T*>(piece.out);
  if (place.whole) return store(out + place.start, narrow_all<T>(total));
  each_inside(piece, place,
              [&](int i, int64_t index) { narrow(total.at[i], out[share.locate(kOut, index)]); });
}

}  // namespace

bool launch_slopes(const SlopesJob& job, cudaStream_t stream) {
  const int64_t blocks = job.parts();
  if (blocks > kMaxBlocks) return false;
  const int threads = int(smaller((job.width / (4 * kWarp) + 1) * kWarp, kMostThreads));
  with_dtype(job.dtype, [&](auto type) {
    slopes_kernel<decltype(type)><<<int(blocks), threads, 0, stream>>>(job);
  });
  return true;
}

bool launch_row_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream) {
  const auto blocks_for = [](const Piece& piece) {
    return ceil_div(count_runs<kGroup>(piece), kThreads);
  };
  bool fits = false;
  with_dtype(batch.dtype, [&](auto type) {
    using T = decltype(type);
    fits = plan<T>(job, batch, blocks_for, [&](const Table<SumsJob>& table) {
      row_sums_kernel<T><<<table.blocks(), kThreads, 0, stream>>>(table);
    });
  });
  return fits;
}

}  // namespace zogx::cuda
