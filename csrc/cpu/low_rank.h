// out = rule(in, sum of weight[k] * A[k] B[k]^T / sqrt(rank)), tiled as a matrix product is.
//
// A term is one column of A[k] with one of B[k]. A panel of the matrix draws its part of some
// terms, and multiplies them into a few rows at a time, in registers. So no factor is ever stored,
// and the memory does not grow with the directions.
#pragma once

#include <array>

#include "cpu/sums.h"
#include "cpu/work.h"

namespace zogx::cpu {
namespace {

// kWidth sums of the compute type.
template <class C>
using Sums = std::conditional_t<std::is_same_v<C, float>, F, std::array<double, kWidth>>;

ZOGX_INLINE void add_draws(F& sums, float weight, F z) {
  sums = Lanes::fma(Lanes::splat(weight), z, sums);
}
ZOGX_INLINE void add_draws(Sums<double>& sums, double weight, F z) {
  const auto draws = bit_cast<std::array<float, kWidth>>(z);
  for (int i = 0; i < kWidth; ++i) sums[i] = fused(weight, double(draws[i]), sums[i]);
}

ZOGX_INLINE F plus(F a, F b) { return a + b; }
ZOGX_INLINE Sums<double> plus(Sums<double> a, const Sums<double>& b) {
  for (int i = 0; i < kWidth; ++i) a[i] += b[i];
  return a;
}

// `count` draws from `element` on. They may run past the factor's end, unused.
inline void draw_factor(const Stream& stream, int64_t element, int count, float* to) {
  with_distribution(stream.distribution, [&](auto distribution) {
    using D = decltype(distribution);
    Piece run{};
    run.first = element;
    for_each_tile<float>(run, nullptr, 0, count, [&](const Tile<float>& tile) {
      const int skip = int(tile.element() % Draws<D>::kAlign), end = skip + tile.count;
      alignas(64) float z[kTile];
      spill(Draws<D>(stream, tile.element() - skip, end), 0, end, z);
      memcpy(to + tile.start, z + skip, tile.count * sizeof(float));
    });
  });
}

template <class T, bool kRankOne>
class Panel {
 public:
  Panel(const SumsJob& job, const Piece& piece, int64_t number) : job_(job), piece_(piece) {
    const int64_t across = ceil_div(piece.columns, kSide);
    row_ = number / across * kSide;
    column_ = number % across * kSide;
    rows_ = int(smaller(kSide, piece.size / piece.columns - row_));
    columns_ = int(smaller(kSide, piece.columns - column_));
  }

  void run(const Shape* shape) {
    for (begin_ = 0; begin_ < job_.noise.samples; begin_ += kSampleBlock) {
      terms_ = smaller(kSampleBlock, job_.noise.samples - begin_) * job_.low_rank;
      for (done_ = 0; done_ < terms_; done_ += kTerms) {
        draw();
        for (int column = 0; column < columns_; column += kStep) {
          for (int row = 0; row < rows_; row += kRows) {
            is_weighted() ? multiply<kRankOne>(row, column) : multiply<false>(row, column);
          }
        }
      }
    }
    for (int row = 0; row < rows_; ++row) {
      const int64_t start = (row_ + row) * piece_.columns + column_;
      for_each_tile<T>(piece_, shape, start, start + columns_, [&](const Tile<T>& tile) {
        finish(job_, tile, totals_[row] + (tile.start - start));
      });
    }
  }

 private:
  using C = Compute<T>;
  static constexpr int kSide = panel_side(kRankOne, sizeof(C));
  static constexpr int kPitch = kSide + 16;  // so that a column does not fall into one cache set
  static constexpr int kTerms = kSampleBlock;
  static constexpr int kRows = (kWidth == 16 ? 8 : 4) / (kRankOne ? 1 : 2);  // as registers allow

  int count() const { return int(smaller(kTerms, terms_ - done_)); }

  // Whether the left factors hold the weights, which saves half of the multiplications.
  bool is_weighted() const {
    return kRankOne && std::is_same_v<C, float> && job_.noise.distribution == Rademacher::kId;
  }

  void draw() {
    const uint64_t key = job_.noise.seed.get();
    const int64_t first_row = piece_.first / piece_.columns + row_;
    for (int t = 0; t < count(); ++t) {
      const int64_t k = begin_ + (done_ + t) / job_.low_rank, j = (done_ + t) % job_.low_rank;
      weights_[t] = C(job_.weight(k));
      if (weights_[t] == 0) continue;
      Stream stream = job_.noise.stream(key, k, piece_.leaf);
      stream.purpose = Purpose::kLeftFactor;
      draw_factor(stream, j * piece_.rows + first_row, ceil_div(rows_, kRows) * kRows, left_[t]);
      stream.purpose = Purpose::kRightFactor;
      draw_factor(stream, j * piece_.columns + column_, ceil_div(columns_, kStep) * kStep,
                  right_[t]);
      // A product with 1 or -1 is exact, so the weight may join a factor without changing a bit.
      for (int i = 0; is_weighted() && i < ceil_div(rows_, kRows) * kRows; ++i)
        left_[t][i] *= float(weights_[t]);
    }
  }

  template <class Body>
  static ZOGX_INLINE void each(const Body& body) {
    ZOGX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      body(r, 0);
      body(r, 1);
    }
  }

  // Adds the drawn terms to kRows rows of two vectors.
  template <bool kWeighted>
  void multiply(int row, int column) {
    Sums<C> sums[kRows][2] = {};
    F z[kRows][2] = {};
    const auto at = [=](auto& panel, int r, int v) { return panel[row + r] + column + v * kWidth; };
    const int64_t rank = kRankOne ? 1 : job_.low_rank;
    if (!kRankOne && done_ > 0) {
      each([&](int r, int v) {
        sums[r][v] = load_unaligned<Sums<C>>(at(sums_, r, v));
        z[r][v] = load(at(z_, r, v));
      });
    }
    const int terms = count();
    int64_t j = weights_[0] == 0 ? 0 : done_ % rank;  // a skipped sample is skipped whole
    for (int t = 0; t < terms; ++t) {
      const C weight = weights_[t];
      if (weight == 0) continue;
      const float* a = left_[t] + row;
      const F b[] = {load(right_[t] + column), load(right_[t] + column + kWidth)};
      if constexpr (kRankOne) {
        each([&](int r, int v) {
          kWeighted ? add_draws(sums[r][v], C(a[r]), b[v])
                    : add_draws(sums[r][v], weight, a[r] * b[v]);
        });
        continue;
      }
      if (j == 0) {
        each([&](int r, int v) { z[r][v] = a[r] * b[v]; });
      } else {
        each([&](int r, int v) { add_draws(z[r][v], a[r], b[v]); });
      }
      if (++j < rank) continue;
      j = 0;
      each([&](int r, int v) { add_draws(sums[r][v], weight, z[r][v] * scale_); });
    }
    if (!kRankOne && done_ + terms < terms_) {
      return each([&](int r, int v) {
        store_unaligned(at(sums_, r, v), sums[r][v]);
        store(at(z_, r, v), z[r][v]);
      });
    }
    each([&](int r, int v) {
      C* total = at(totals_, r, v);
      if (begin_ > 0) sums[r][v] = plus(load_unaligned<Sums<C>>(total), sums[r][v]);
      store_unaligned(total, sums[r][v]);
    });
  }

  const SumsJob& job_;
  const Piece& piece_;
  const float scale_ = low_rank_scale(job_.low_rank);
  int64_t row_, column_;  // of the panel's corner, within the piece
  int rows_, columns_;
  int64_t begin_, terms_, done_;  // a block's first sample, its terms, and those multiplied so far

  C weights_[kTerms];
  alignas(64) float left_[kTerms][kPitch], right_[kTerms][kPitch];
  alignas(64) C totals_[kSide][kPitch];
  // At higher ranks a block of samples has more terms than are drawn at once.
  alignas(64) C sums_[kRankOne ? 1 : kSide][kPitch];
  alignas(64) float z_[kRankOne ? 1 : kSide][kPitch];
};

}  // namespace
}  // namespace zogx::cpu
