// What printed episode kernels are made of, for both back ends.
#pragma once

#include "core/distributions.h"
#include "core/stream.h"

#ifdef __CUDACC__
#include "episode/cuda_group.h"
#else
#include "episode/cpu_group.h"
#endif

namespace zogx::episode {

// x P(x^2) / Q(x^2), with the least greatest relative error on [0, 9], past which tanh rounds to 1.
// With rounding, that error is below 4e-7.
ZOGX_INLINE F tanh(F x) {
  using L = Lanes;
  const F one = L::splat(1.0f), s = L::at_most(L::splat(81.0f), x * x);
  F p = L::fma(L::splat(1.34198261e-08f), s, L::splat(2.06612658e-05f));
  F q = L::fma(L::splat(7.80473101e-07f), s, L::splat(3.29103874e-04f));
  p = L::fma(p, s, L::splat(3.49899614e-03f));
  q = L::fma(q, s, L::splat(2.58902069e-02f));
  p = L::fma(p, s, L::splat(1.33839801e-01f));
  q = L::fma(q, s, L::splat(4.67173010e-01f));
  p = L::fma(p, s, one);
  q = L::fma(q, s, one);
  return L::at_least(-one, L::at_most(one, x * p / q));
}

ZOGX_INLINE D tanh(D x) { return library::tanh(x); }
ZOGX_INLINE F multiply_add(F a, F b, F c) { return Lanes::fma(a, b, c); }
ZOGX_INLINE D multiply_add(D a, D b, D c) { return a * b + c; }

// A NaN in either operand gives NaN, as in torch.
template <class V>
ZOGX_INLINE V minimum(V a, V b) {
  return select((a < b) | (a != a), a, b);
}
template <class V>
ZOGX_INLINE V maximum(V a, V b) {
  return select((b < a) | (a != a), a, b);
}

// The least k at which the distribution function of Poisson(rate) passes u. The sum can stop
// short of u by rounding, so the search also ends where the terms have vanished.
ZOGX_OUTLINED D poisson(D rate, D u) {
  const D one = splat(1.0);
  D k = splat(0.0), term = exp(-rate), sum = term;
  B goes_on = (sum <= u) & (k < term);
  for (double next = 1; any(goes_on); ++next) {
    k = select(goes_on, k + one, k);
    term = term * (rate * splat(1 / next));
    sum = sum + term;
    goes_on = goes_on & (sum <= u) & (splat(0.0) < term);
  }
  return k;
}

ZOGX_INLINE constexpr int parts(int size) { return (size + kSplit - 1) / kSplit; }

// A row's elements. Its kSplit lanes hold neighbouring ones, and each part holds the next kSplit.
template <class V, int kSize>
struct Array {
  using Value = V;
  V part[parts(kSize)];
};

template <class V, int kSize>
ZOGX_INLINE V get(const Array<V, kSize>& x, uint32_t i) {
  return element(x.part, i);
}

template <class V, class Stored>
ZOGX_INLINE V get(const Reader<V, Stored>& x, int64_t i) {
  return spread(x, i, 0, 1);
}

// The elements must be put in order.
template <class V, int kSize>
ZOGX_INLINE void put(Array<V, kSize>& x, uint32_t i, V value) {
  V& part = x.part[i / kSplit];
  part = i % kSplit ? select(is_place(i % kSplit), value, part) : value;
}

template <class V, int kSize>
ZOGX_INLINE V spread(const Array<V, kSize>& x, int start, int stride, int count) {
  if (stride == 1 && uint32_t(start) % kSplit == 0) return x.part[uint32_t(start) / kSplit];
  V result = get(x, start);
  for (int place = 1; place < kSplit && place < count; ++place) {
    result = select(is_place(place), get(x, start + place * stride), result);
  }
  return result;
}

template <class V, int kSize>
ZOGX_INLINE V take(const Array<V, kSize>& x, int64_t start, int64_t stride, Q index) {
  return take(x.part, start, stride, index);
}

// Part `k` of the kSize elements start, start + stride, and so on.
template <int kSize, class From>
ZOGX_INLINE typename From::Value part_of(const From& x, int start, int stride, int k) {
  return spread(x, start + k * kSplit * stride, stride, kSize - k * kSplit);
}

template <class V, int kSize, class Stored>
ZOGX_INLINE void read(Array<V, kSize>& x, const Reader<V, Stored>& from) {
  ZOGX_FOR(k, parts(kSize)) x.part[k] = part_of<kSize>(from, 0, 1, k);
}

template <class Stored, class V, int kSize>
ZOGX_INLINE void write(const Buffer& buffer, const Group& group, int e, int64_t offset,
                       const Array<V, kSize>& x) {
  ZOGX_FOR(k, parts(kSize)) {
    write<Stored>(buffer, group, e, offset + k * kSplit, x.part[k], kSize - k * kSplit);
  }
}

// Combines kCount elements. Four chains run side by side, since one would leave the processor
// waiting. Their order does not depend on the split.
template <int kCount, class V, int kSize, class Combine>
ZOGX_INLINE V fold(const Array<V, kSize>& x, int start, int stride, Combine combine) {
  static_assert(kCount >= 4);
  const auto at = [&](int i) { return get(x, start + i * stride); };
  V a = at(0), b = at(1), c = at(2), d = at(3);
  ZOGX_FOR(round, kCount / 4 - 1) {
    a = combine(a, at(4 * round + 4));
    b = combine(b, at(4 * round + 5));
    c = combine(c, at(4 * round + 6));
    d = combine(d, at(4 * round + 7));
  }
  ZOGX_FOR(i, kCount % 4) a = combine(a, at(kCount / 4 * 4 + i));
  return combine(combine(a, b), combine(c, d));
}

// Whether so many weights could stay in a GPU thread's registers.
template <class V, int kCount>
constexpr bool kAreFew = kCount * sizeof(V) <= 640;

// A member's matrix, in the order in which `layer` reads it: blocks of outputs, whose sums stay in
// registers, and within a block one input after another.
template <class V, int kOutputs, int kInputs>
struct Matrix {
  static constexpr int kParts = parts(kOutputs);
  static constexpr int kMost = kAccumulators / kPack / int(sizeof(V) / sizeof(F));
  static constexpr int kBlocks = (kParts + kMost - 1) / kMost;
  static constexpr int kBlock = (kParts + kBlocks - 1) / kBlocks;
  static constexpr int kWhole = kParts / kBlock * kBlock;  // the parts that are in whole blocks
  Storage<V, kParts * kInputs> storage;

  template <class From>
  ZOGX_OUTLINED Matrix(const From& from, int start, int output_stride, int input_stride) {
    const auto keep = [&](int k, int i, V weights) {
      const int first = k / kBlock * kBlock, width = k < kWhole ? kBlock : kParts - kWhole;
      storage.part[first * kInputs + i * width + k - first] = weights;
    };
    if constexpr (kSplit == 1) {  // then the whole of a dense matrix is one run, in either order
      const bool by_outputs = input_stride == 1 && output_stride == kInputs;
      const bool by_inputs = output_stride == 1 && input_stride == kOutputs;
      const auto dense = [&](uint32_t t, V weights) {
        by_outputs ? keep(t / kInputs, t % kInputs, weights)
                   : keep(t % kOutputs, t / kOutputs, weights);
      };
      if ((by_outputs || by_inputs) && spread_all<kOutputs * kInputs>(from, start, 0, 1, dense)) {
        return;
      }
    }
    ZOGX_FOR_SIZED(k, kParts, (kAreFew<V, kParts * kInputs>)) {
      const auto row = [&](int i, V weights) { keep(k, i, weights); };
      const int own = start + k * kSplit * output_stride, count = kOutputs - k * kSplit;
      if (input_stride == 1 && spread_all<kInputs>(from, own, output_stride, count, row)) continue;
      ZOGX_FOR_SIZED(i, kInputs, (kAreFew<V, kParts * kInputs>)) {
        row(i, spread(from, own + i * input_stride, output_stride, count));
      }
    }
  }
};

// One block of a layer. A narrow one keeps several sums for each output, since a single chain of
// additions would leave the processor waiting.
template <int kRows, int kWidth, int kInputs, class V, class Out, class In>
ZOGX_INLINE void block(Out* y, int first, const V* weights, const In* x, int start, int stride) {
  constexpr int kWanted = kRows * kWidth > 4 ? 1 : 8 / (kRows * kWidth);
  constexpr int kChains = kInputs < 4 * kWanted ? 1 : kWanted;
  V sum[kChains * kRows * kWidth] = {};
  const auto add = [&](int chain, int i) {
    ZOGX_UNROLL
    for (int e = 0; e < kRows; ++e) {
      const V input = get(x[e], start + i * stride);
      ZOGX_UNROLL
      for (int k = 0; k < kWidth; ++k) {
        V& own = sum[(chain * kRows + e) * kWidth + k];
        own = multiply_add(weights[i * kWidth + k], input, own);
      }
    }
  };
  constexpr int kRounds = kInputs / kChains;
  ZOGX_FOR_SIZED(round, kRounds, (kAreFew<V, kWidth * kInputs>)) {
    ZOGX_UNROLL
    for (int chain = 0; chain < kChains; ++chain) add(chain, round * kChains + chain);
  }
  ZOGX_UNROLL
  for (int chain = 0; chain < kInputs % kChains; ++chain) add(chain, kRounds * kChains + chain);
  ZOGX_UNROLL
  for (int j = 0; j < kRows * kWidth; ++j) {
    ZOGX_UNROLL
    for (int chain = 1; chain < kChains; ++chain) sum[j] = sum[j] + sum[chain * kRows * kWidth + j];
    y[j / kWidth].part[first + j % kWidth] = sum[j];
  }
}

// y[e] = matrix times the elements start, start + stride, and so on of x[e], for kRows rows.
template <int kRows, class V, int kOutputs, int kInputs, class In>
ZOGX_OUTLINED void layer(Array<V, kOutputs>* __restrict y, const Matrix<V, kOutputs, kInputs>& m,
                         const In* __restrict x, int start, int stride) {
  using M = Matrix<V, kOutputs, kInputs>;
  constexpr int kBlocks = M::kWhole / M::kBlock;
  ZOGX_FOR(b, kBlocks) {
    const int first = b * M::kBlock;
    block<kRows, M::kBlock, kInputs>(y, first, m.storage.part + first * kInputs, x, start, stride);
  }
  if constexpr (M::kWhole < M::kParts) {
    const V* rest = m.storage.part + M::kWhole * kInputs;
    block<kRows, M::kParts - M::kWhole, kInputs>(y, M::kWhole, rest, x, start, stride);
  }
}

// The words of a step's draw, at the addresses that docs/stream.md gives.
template <class Distribution>
ZOGX_OUTLINED PhiloxOutput<Word> words(uint64_t seed, Word start, uint32_t step, uint64_t call) {
  const Stream stream{seed, Purpose::kNoise, Distribution::kId, 0, step};
  return stream.call(uint32_t(call >> 32), uint32_t(call), start);
}

ZOGX_OUTLINED Pair<F> normal_pair(Word word) { return Normal::pair<Lanes>(bits_of(word)); }

template <int kSize>
ZOGX_INLINE void normal(Array<F, kSize>& x, uint64_t seed, Word start, uint32_t step, int draw) {
  constexpr int kCalls = (kSize + 7) / 8;
  ZOGX_FOR_SIZED(call, kCalls, kCalls <= 8) {
    const auto output = words<Normal>(seed, start, step, (uint64_t(draw) << 29) + call);
    ZOGX_FOR(i, 4) {
      if (const int at = 8 * call + 2 * i; at < kSize) {
        const Pair<F> z = normal_pair(output.word[i]);
        put(x, at, z.even);
        if (at + 1 < kSize) put(x, at + 1, z.odd);
      }
    }
  }
}

template <int kSize>
ZOGX_INLINE void uniform(Array<F, kSize>& x, uint64_t seed, Word start, uint32_t step, int draw) {
  constexpr int kCalls = (kSize + 3) / 4;
  ZOGX_FOR_SIZED(call, kCalls, kCalls <= 8) {
    const auto output = words<Uniform>(seed, start, step, (uint64_t(draw) << 29) + call);
    ZOGX_FOR(i, 4) {
      if (4 * call + i < kSize) {
        put(x, 4 * call + i, Lanes::to_float(bits_of(output.word[i]) & 0xffffffu) * 0x1p-24f);
      }
    }
  }
}

}  // namespace zogx::episode
