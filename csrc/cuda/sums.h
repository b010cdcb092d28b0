// out = rule(in, sum of weight[k] * z[k]), as functions of the block and the thread.
#pragma once

#include "cuda/group.h"

namespace zogx::cuda {

template <class C, class D>
ZOGX_INLINE Eight<C> block_sum(const Job& job, const Source<D>& source, int64_t begin) {
  Eight<C> sum{};
  const int count = int(smaller(kSampleBlock, job.samples - begin));
  ZOGX_ROLLED
  for (int j = 0; j < count; ++j) {
    const C weight = C(job.weight(begin + j));
    if (weight == 0) continue;
    const Eight<float> z = source(begin + j);
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) sum.at[i] = fused(weight, C(z.at[i]), sum.at[i]);
  }
  return sum;
}

// Applies whichever rule it is called with, and says what must be stored.
template <class C>
struct Apply {
  const Group& group;
  const Eight<C>& sum;
  Eight<C>& x;
  bool& stochastic;

  template <class Rule>
  ZOGX_INLINE void operator()(const Rule& rule) const {
    Eight<C> moments[kMaxMoments] = {};
    ZOGX_UNROLL
    for (int m = 0; m < Rule::kMoments; ++m) {
      moments[m] = group.load(static_cast<const C*>(group.piece.moment[m]), nullptr);
    }
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      x.at[i] = rule.apply(x.at[i], sum.at[i], moments[0].at[i], moments[1].at[i]);
    }
    ZOGX_UNROLL
    for (int m = 0; m < Rule::kMoments; ++m) {
      group.store(static_cast<C*>(group.piece.moment[m]), nullptr, moments[m]);
    }
    stochastic = Rule::kStochastic;
  }
};

template <class T>
ZOGX_INLINE Eight<T> load_input(const Group& group) {
  if (!group.piece.in) return {};
  return group.load(static_cast<const T*>(group.piece.in), group.shape);
}

template <class T>
ZOGX_INLINE void finish(const Job& job, const Group& group, const Eight<T>& input,
                        const Eight<Compute<T>>& sum) {
  using C = Compute<T>;
  Eight<C> x = widen_all(input);
  bool stochastic = false;
  with_rule<C>(job.rule, job.coefficients, job.enabled(), Apply<C>{group, sum, x, stochastic});
  if constexpr (sizeof(T) == 2) {
    if (stochastic) {
      const Eight<float> bits =
          draw<RoundingBits>(rounding_stream(job.key(), group.piece.leaf), group.element());
      ZOGX_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        x.at[i] = round_randomly(T{}, x.at[i], bit_cast<uint32_t>(bits.at[i]));
      }
    }
  }
  group.store(static_cast<T*>(group.piece.out), group.shape, narrow_all<T>(x));
}

// Many elements: a thread takes all the samples of one group.
template <class T, class D>
ZOGX_INLINE void sums(const Table& table, uint32_t block, int thread) {
  using C = Compute<T>;
  const Job& job = table.job;
  const int index = table.piece_of(block);
  const Piece& piece = table.pieces[index];
  const int64_t number = int64_t(block - table.first_block[index]) * kThreads + thread;
  if (number >= count_groups(piece)) return;

  const Group group(table, piece, number);
  const Eight<T> input = load_input<T>(group);  // early, so that the draws hide its latency
  const Source<D> source(job, job.key(), piece.leaf, group.element());
  Eight<C> total;
  ZOGX_UNROLL
  for (int i = 0; i < kGroup; ++i) total.at[i] = C(-0.0);  // -0 + s is s, whatever s is
  for (int64_t begin = 0; begin < job.samples; begin += kSampleBlock) {
    const Eight<C> sum = block_sum<C>(job, source, begin);
    ZOGX_UNROLL
    for (int i = 0; i < kGroup; ++i) total.at[i] += sum.at[i];
  }
  finish<T>(job, group, input, total);
}

template <class C>
struct SharedMemory {
  Eight<C> partial[kThreads];  // [slice][group]
  Eight<C> total[kThreads / 2];
};

// Few elements, many samples: `slices` threads share a group. In each round every one of them sums
// a block of samples, and then the blocks' sums are added in order. A barrier follows each phase.
template <class T, class D>
struct SharedSums {
  using C = Compute<T>;

  const Table& table;
  SharedMemory<C>& shared;
  const Piece& piece;
  int groups;     // in this block
  int64_t first;  // the number of its first group

  ZOGX_INLINE SharedSums(const Table& table, SharedMemory<C>& shared, uint32_t block)
      : table(table),
        shared(shared),
        piece(table.pieces[table.piece_of(block)]),
        groups(kThreads / table.slices),
        first(int64_t(block - table.first_block[&piece - table.pieces]) * groups) {}

  ZOGX_INLINE int64_t sample_blocks() const { return ceil_div(table.job.samples, kSampleBlock); }
  ZOGX_INLINE int64_t phases() const { return 2 * ceil_div(sample_blocks(), table.slices) + 1; }

  ZOGX_INLINE void run(int64_t phase, int thread) const {
    const int64_t done = phase / 2 * table.slices;  // blocks of samples, in earlier rounds
    const int present = int(smaller(groups, count_groups(piece) - first));
    if (phase + 1 == phases()) {
      if (thread >= present) return;
      const Group group(table, piece, first + thread);
      finish<T>(table.job, group, load_input<T>(group), shared.total[thread]);
    } else if (phase % 2 == 0) {
      const int64_t block = done + thread / groups;
      if (thread % groups >= present || block >= sample_blocks()) return;
      const Group group(table, piece, first + thread % groups);
      const Source<D> source(table.job, table.job.key(), piece.leaf, group.element());
      shared.partial[thread] = block_sum<C>(table.job, source, block * kSampleBlock);
    } else {
      const int slices = int(smaller(table.slices, sample_blocks() - done));
      for (int element = thread; element < present * kGroup; element += kThreads) {
        const int g = element / kGroup, i = element % kGroup;
        C total = done == 0 ? C(-0.0) : shared.total[g].at[i];
        for (int s = 0; s < slices; ++s) total += shared.partial[s * groups + g].at[i];
        shared.total[g].at[i] = total;
      }
    }
  }
};

}  // namespace zogx::cuda
