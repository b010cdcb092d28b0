// Compiled once for each instruction set, with ZOGX_LANES and ZOGX_KERNEL naming it.
#include ZOGX_LANES

#include "cpu/points.h"
#include "cpu/sums.h"
#include "cpu/work.h"

namespace zogx::cpu {

void ZOGX_KERNEL(const Job& job, const Batch& batch, const Piece& piece, int64_t sample,
                 int64_t begin, int64_t end) {
  const Shape* shape = piece.shape == kContiguous ? nullptr : batch.shapes + piece.shape;
  with_dtype(batch.dtype, [&](auto type) {
    with_source(job, [&](auto source) {
      using T = decltype(type);
      using D = decltype(source);
      for_each_tile<T>(piece, shape, begin, end, [&](const Tile<T>& tile) {
        job.sums ? sums<T, D>(job, tile) : points<T, D>(job, sample, tile);
      });
    });
  });
}

}  // namespace zogx::cpu
