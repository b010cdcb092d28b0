// out = rule(in, sum of weight[k] * A[k] B[k]^T / sqrt(rank)), tiled as a matrix product is.
//
// A term is one column of A[k] with one of B[k]. A block draws its tile's part of some terms into
// shared memory, and each thread multiplies them into a few rows of one group, in registers. So no
// factor is ever stored, and the memory does not grow with the directions.
#include "cuda/finish.h"
#include "cuda/kernels.h"

namespace zogx::cuda {
namespace {

constexpr int kTerms = 16;  // drawn at a time
constexpr int kDrawers = kThreads / kTerms;
constexpr int kColumnGroups = 16, kTileColumns = kColumnGroups * kGroup;

// At rank 1 a product goes straight into its sum, which leaves registers for twice the rows.
template <class T, bool kRankOne>
struct Tile {
  static constexpr int kThreadRows = kRankOne && sizeof(T) < 8 ? 8 : 4;
  static constexpr int kRows = kThreadRows * kThreads / kColumnGroups;
  static constexpr int kRowGroups = kRows / kGroup, kGroups = kRowGroups + kColumnGroups;

  // The groups of A and then of B. Their halves lie apart, so that reads meet no bank conflict.
  float4 halves[kTerms][2][kGroups];
  Compute<T> weights[kTerms];
  Eight<Compute<T>> totals[kRows][kColumnGroups];

  static ZOGX_INLINE int64_t across(const Piece& piece) {
    return ceil_div(piece.columns, kTileColumns);
  }

  ZOGX_DEVICE Eight<float> group(int term, int first_half, int number) const {
    const float4 both[] = {halves[term][first_half][number], halves[term][1][number]};
    return bit_cast<Eight<float>>(both);
  }
};

// Draws the eight values from `element` on, which need not start a group of the stream.
template <class D>
ZOGX_DEVICE void draw_factor(const Stream& stream, uint64_t element, float4& low, float4& high) {
  const int skip = element % kGroup;
  if (skip == 0) {
    const Eight<float> z = draw<D>(stream, element);
    low = {z.at[0], z.at[1], z.at[2], z.at[3]}, high = {z.at[4], z.at[5], z.at[6], z.at[7]};
    return;
  }
#pragma unroll 1
  for (int done = -skip; done < kGroup; done += kGroup) {
    const Eight<float> z = draw<D>(stream, element + done);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const unsigned at = done + i;
      if (at < kGroup) reinterpret_cast<float*>(at < 4 ? &low : &high)[at % 4] = z.at[i];
    }
  }
}

template <class T, bool kRankOne>
ZOGX_DEVICE void finish_tile(const SumsJob& job, const Share& share, const Tile<T, kRankOne>& tile,
                             int64_t start, int rows, int columns) {
  const Piece& piece = share.piece;
  if (piece.shape != kAligned || piece.columns % kGroup != 0) {
#pragma unroll 1
    for (int r = 0; r < rows && threadIdx.x < columns; ++r) {
      finish_element<T>(job, share, start + int64_t(r) * piece.columns + threadIdx.x,
                        tile.totals[r][threadIdx.x / kGroup].at[threadIdx.x % kGroup]);
    }
    return;
  }
  const int group = threadIdx.x % kColumnGroups;
  const uint64_t key = job.noise.seed.get();
  if (group * kGroup >= columns) return;
  with_rule<Compute<T>>(job, [&](auto rule) {
#pragma unroll 1
    for (int r = threadIdx.x / kColumnGroups; r < rows; r += kThreads / kColumnGroups) {
      const int64_t at = start + int64_t(r) * piece.columns + group * kGroup;
      const Eight<T> x = piece.in ? load(static_cast<const T*>(piece.in) + at) : Eight<T>{};
      finish_group(rule, piece, key, at, x, tile.totals[r][group]);
    }
  });
}

template <class T, bool kRankOne>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    low_rank_sums_kernel(const __grid_constant__ Table<SumsJob> table, float scale) {
  using C = Compute<T>;
  using Shared = Tile<T, kRankOne>;
  constexpr int kRows = Shared::kThreadRows;
  static_assert(kThreads == kTileColumns && kSampleBlock % kTerms == 0);
  __shared__ Shared tile;
  const SumsJob& job = table.job;
  const Share share = table.share();
  const Piece& piece = share.piece;
  const uint64_t key = job.noise.seed.get();
  const uint32_t rank = kRankOne ? 1 : uint32_t(job.low_rank);

  const uint32_t across = uint32_t(Shared::across(piece));
  const int32_t row = share.block / across * Shared::kRows;  // within the piece
  const int32_t column = share.block % across * kTileColumns;
  const int32_t matrix_row = int32_t(piece.first / piece.columns) + row;
  const int own_row = threadIdx.x / kColumnGroups * kRows, own_group = threadIdx.x % kColumnGroups;

  for (int64_t begin = 0; begin < job.noise.samples; begin += kSampleBlock) {
    // Within a block of samples, terms fit 32 bits: the operator limits the rank.
    const uint32_t terms = uint32_t(smaller(kSampleBlock, job.noise.samples - begin)) * rank;
    Eight<C> sums[kRows] = {};
    Eight<float> z[kRows];
    uint32_t column_of_factor = 0;
    for (uint32_t done = 0; done < terms; done += kTerms) {
      const int count = min(uint32_t(kTerms), terms - done);
      __syncthreads();
      if (threadIdx.x < count) {
        tile.weights[threadIdx.x] = C(job.weight(begin + (done + threadIdx.x) / rank));
      }
      with_distribution(job.noise.distribution, [&](auto distribution) {
        // A thread draws every eighth group of one term, so its addresses take little arithmetic.
        const uint32_t t = threadIdx.x / kDrawers, k = (done + t) / rank, j = (done + t) % rank;
        Stream stream = job.noise.stream(key, begin + k, piece.leaf);
#pragma unroll(kRankOne ? 3 : 1)
        for (int first = 0; first < Shared::kGroups; first += kDrawers) {
          const uint32_t g = first + threadIdx.x % kDrawers;
          if (t >= count || g >= Shared::kGroups) break;
          const bool left = g < Shared::kRowGroups;
          stream.purpose = left ? Purpose::kLeftFactor : Purpose::kRightFactor;
          const uint32_t at = g * kGroup + (left ? matrix_row : uint32_t(column) - Shared::kRows);
          draw_factor<decltype(distribution)>(
              stream, uint64_t(j) * uint32_t(left ? piece.rows : piece.columns) + at,
              tile.halves[t][0][g], tile.halves[t][1][g]);
        }
      });
      __syncthreads();

#pragma unroll(kRankOne ? 4 : 1)
      for (int t = 0; t < count; ++t) {
        const C weight = tile.weights[t];
        if (weight == 0) continue;
        const Eight<float> a = tile.group(t, own_row % kGroup / 4, own_row / kGroup);
        const Eight<float> b = tile.group(t, 0, Shared::kRowGroups + own_group);
        if (column_of_factor == 0) {
#pragma unroll
          for (int r = 0; r < kRows; ++r) z[r] = group_of([&](int i) { return a.at[r] * b.at[i]; });
        } else {
#pragma unroll
          for (int r = 0; r < kRows; ++r) add_sample(z[r], a.at[r], b);
        }
        if (!kRankOne && ++column_of_factor < rank) continue;
        column_of_factor = 0;
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          add_sample(sums[r], weight,
                     kRankOne ? z[r] : group_of([&](int i) { return z[r].at[i] * scale; }));
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Eight<C>& total = tile.totals[own_row + r][own_group];
      total = begin == 0 ? sums[r] : total + sums[r];
    }
  }
  __syncthreads();
  const int rows = int(smaller(Shared::kRows, piece.size / piece.columns - row));
  finish_tile(job, share, tile, int64_t(row) * piece.columns + column, rows,
              min(kTileColumns, piece.columns - column));
}

template <class T, bool kRankOne>
bool launch(const SumsJob& job, const Batch& batch, cudaStream_t stream) {
  using Shared = Tile<T, kRankOne>;
  const auto blocks_for = [](const Piece& piece) {
    return ceil_div(piece.size / piece.columns, Shared::kRows) * Shared::across(piece);
  };
  return plan<T>(job, batch, blocks_for, [&](const Table<SumsJob>& table) {
    low_rank_sums_kernel<T, kRankOne>
        <<<table.blocks(), kThreads, 0, stream>>>(table, low_rank_scale(job.low_rank));
  });
}

}  // namespace

bool launch_low_rank_sums(const SumsJob& job, const Batch& batch, cudaStream_t stream) {
  bool fits = false;
  with_dtype(batch.dtype, [&](auto type) {
    using T = decltype(type);
    fits = (job.low_rank == 1 ? launch<T, true> : launch<T, false>)(job, batch, stream);
  });
  return fits;
}

}  // namespace zogx::cuda
