// Compiled once for each instruction set, with ZOGX_LANES and ZOGX_KERNELS naming it.
#include ZOGX_LANES

#include "cpu/adaptive.h"
#include "cpu/layer.h"
#include "cpu/low_rank.h"
#include "cpu/low_rank_layer.h"
#include "cpu/points.h"
#include "cpu/reductions.h"
#include "cpu/row_sums.h"
#include "cpu/sums.h"
#include "cpu/work.h"

namespace zogx::cpu {
namespace {

const Shape* shape_of(const Batch& batch, const Piece& piece) {
  return piece.shape == kContiguous ? nullptr : batch.shapes + piece.shape;
}

void run_points(const PointsJob& job, const Batch& batch, const Piece& piece, int64_t sample,
                int64_t begin, int64_t end) {
  with_dtype(batch.dtype, [&](auto type) {
    with_source(job, [&](auto source) {
      using T = decltype(type);
      for_each_tile<T>(piece, shape_of(batch, piece), begin, end, [&](const Tile<T>& tile) {
        using D = decltype(source);
        if constexpr (!std::is_same_v<D, Factors> && !std::is_same_v<D, Tabulated>) {
          if (job.by_element) return points_by_element<T, D>(job, sample, tile);
        }
        points<T, D>(job, sample, tile);
      });
    });
  });
}

void run_sums(const SumsJob& job, const Batch& batch, const Piece& piece, int64_t begin,
              int64_t end) {
  with_dtype(batch.dtype, [&](auto type) {
    with_source(job.noise, [&](auto source) {
      using T = decltype(type);
      for_each_tile<T>(piece, shape_of(batch, piece), begin, end, [&](const Tile<T>& tile) {
        using D = decltype(source);
        if (job.row_size) return row_sums<T, D>(job, tile);
        if constexpr (!std::is_same_v<D, Tabulated>) {
          if constexpr (!kIsHalf<T>) {
            if (job.squares) return both_sums<T, D>(job, tile);
          }
          sums<T, D>(job, tile);
        }
      });
    });
  });
}

void run_panel(const SumsJob& job, const Batch& batch, const Piece& piece, int64_t number) {
  with_dtype(batch.dtype, [&](auto type) {
    using T = decltype(type);
    if (job.low_rank == 1) return Panel<T, true>(job, piece, number).run(shape_of(batch, piece));
    Panel<T, false>(job, piece, number).run(shape_of(batch, piece));
  });
}

}  // namespace

extern const Kernels ZOGX_KERNELS{run_points, run_sums,           run_panel,  run_layer,
                                  run_norm,   run_low_rank_layer, run_slopes, run_largest};

}  // namespace zogx::cpu
