// Many members' small layers. The lanes run along whichever axis of the weights is contiguous.
#pragma once

#include "core/layer.h"
#include "cpu/reductions.h"
#include "cpu/tile.h"

namespace zogx::cpu {
namespace {

// One member's operands, from one of its rows on.
struct LayerRows {
  const float *x, *weight, *bias;
  float* out;
};

// The processor's own prefetch stops at the end of a page.
ZOGX_INLINE void prefetch_a_page_on(const float* at) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(at) + 4096));
}

// kRows rows of kVectors vectors of outputs, from output j on, stay in registers.
template <class L, int kRows, int kVectors>
ZOGX_INLINE void across_outputs(const LayerJob& job, const LayerRows& at, int64_t j) {
  using V = typename L::F;
  constexpr int kLanes = sizeof(V) / sizeof(float);
  V sums[kRows][kVectors] = {};
  const float *x = at.x, *weight = at.weight + j * job.weight.column;
  for (int64_t i = 0; i < job.inputs; ++i) {
    if constexpr (kRows == 1 && kVectors > 1) {  // each weight is read once, so memory is the limit
      ZOGX_UNROLL
      for (int at = 0; at < kVectors * kLanes; at += 16) prefetch_a_page_on(weight + at);
    }
    ZOGX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const V input = L::splat(load_unaligned<float>(x + r * job.x.row));
      ZOGX_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = L::fma(input, load_unaligned<V>(weight + v * kLanes), sums[r][v]);
      }
    }
    x += job.x.column;
    weight += job.weight.row;
  }
  ZOGX_UNROLL
  for (int r = 0; r < kRows; ++r) {
    ZOGX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t column = j + v * kLanes;
      if (at.bias) {
        sums[r][v] += load_unaligned<V>(at.bias + r * job.bias.row + column * job.bias.column);
      }
      store_unaligned(at.out + r * job.outputs + column, sums[r][v]);
    }
  }
}

// kRows rows of kOutputs outputs, from output j on, as dot products.
template <int kRows, int kOutputs>
ZOGX_INLINE void across_inputs(const LayerJob& job, const LayerRows& at, int64_t j) {
  F sums[kRows][kOutputs] = {};
  const float* weight = at.weight + j * job.weight.column;
  const int64_t whole = job.inputs / kWidth * kWidth;
  for (int64_t i = 0; i < whole; i += kWidth) {
    ZOGX_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F input = load_unaligned<F>(at.x + r * job.x.row + i);
      ZOGX_UNROLL
      for (int o = 0; o < kOutputs; ++o) {
        const F factor = load_unaligned<F>(weight + o * job.weight.column + i);
        sums[r][o] = Lanes::fma(input, factor, sums[r][o]);
      }
    }
  }
  ZOGX_UNROLL
  for (int r = 0; r < kRows; ++r) {
    ZOGX_UNROLL
    for (int o = 0; o < kOutputs; ++o) {
      const F lanes = sums[r][o];
      float sum = sum_of_lanes<float, kWidth>(&lanes);
      for (int64_t i = whole; i < job.inputs; ++i) {
        sum = fused(load_unaligned<float>(at.x + r * job.x.row + i),
                    load_unaligned<float>(weight + o * job.weight.column + i), sum);
      }
      if (at.bias) {
        sum += load_unaligned<float>(at.bias + r * job.bias.row + (j + o) * job.bias.column);
      }
      at.out[r * job.outputs + j + o] = sum;
    }
  }
}

enum class Along { kOutputs, kInputs, kNeither };

template <Along kAlong, int kRows>
ZOGX_INLINE void all_outputs(const LayerJob& job, const LayerRows& at) {
  constexpr int kMany = kRows == 1 ? 4 : 2;  // enough sums to hide the latency of each
  int64_t j = 0;
  if constexpr (kAlong == Along::kOutputs) {
    for (; kRows == 1 && j + 8 * kWidth <= job.outputs; j += 8 * kWidth) {
      across_outputs<Lanes, 1, 8>(job, at, j);
    }
    for (; j + kMany * kWidth <= job.outputs; j += kMany * kWidth) {
      across_outputs<Lanes, kRows, kMany>(job, at, j);
    }
    for (; j < job.outputs; j += kWidth) {  // the last vector may overlap the one before it
      across_outputs<Lanes, kRows, 1>(job, at, smaller(j, job.outputs - kWidth));
    }
  } else if constexpr (kAlong == Along::kInputs) {
    for (; j + kMany <= job.outputs; j += kMany) across_inputs<kRows, kMany>(job, at, j);
    for (; j < job.outputs; ++j) across_inputs<kRows, 1>(job, at, j);
  } else {
    for (; j < job.outputs; ++j) across_outputs<OneLane, kRows, 1>(job, at, j);
  }
}

// The job is a copy, so that the compiler knows that no store changes it.
template <Along kAlong>
void layers_along(const LayerJob job, int64_t begin, int64_t end) {
  const int64_t size = job.rows * job.outputs;
  for (int64_t m = begin; m < end; ++m) {
    const auto from_row = [&](int64_t r) {
      const float* bias = job.bias.data;
      return LayerRows{job.x.data + m * job.x.member + r * job.x.row,
                       job.weight.data + m * job.weight.member,
                       bias ? bias + m * job.bias.member + r * job.bias.row : nullptr,
                       job.out + m * size + r * job.outputs};
    };
    int64_t r = 0;
    for (; r + 4 <= job.rows; r += 4) all_outputs<kAlong, 4>(job, from_row(r));
    for (; r < job.rows; ++r) all_outputs<kAlong, 1>(job, from_row(r));
  }
}

// For the members [begin, end).
void run_layer(const LayerJob& job, int64_t begin, int64_t end) {
  const bool bias_is_contiguous = !job.bias.data || job.bias.column == 1;
  if (job.weight.column == 1 && bias_is_contiguous && job.outputs >= kWidth) {
    layers_along<Along::kOutputs>(job, begin, end);
  } else if (job.weight.row == 1 && job.x.column == 1 && job.inputs >= kWidth) {
    layers_along<Along::kInputs>(job, begin, end);
  } else {
    layers_along<Along::kNeither>(job, begin, end);
  }
}

// For the vectors [begin, end).
void run_norm(const NormJob& given, int64_t begin, int64_t end) {
  const NormJob job = given;
  constexpr int kTogether = 8;  // vectors, whose sums and roots then overlap in time
  for (; begin < end; begin += kTogether) {
    const int count = int(smaller(kTogether, end - begin));
    const auto sum = [&](int v, const auto& term) {
      return sum_of<float>(job.width, term, job.x + (begin + v) * job.width);
    };
    NormJob::Moments moments[kTogether];
    for (int v = 0; v < count; ++v) {
      moments[v] = job.moments(begin + v, [&](const auto& term) { return sum(v, term); });
    }
    for (int v = 0; v < count; ++v) {
      const int64_t first = (begin + v) * job.width, weights = (begin + v) / job.rows * job.width;
      const auto moment = moments[v];
      ZOGX_INDEPENDENT
      for (int64_t i = 0; i < job.width; ++i)
        job.out[first + i] = job.output(moment, job.x[first + i], weights + i);
    }
  }
}

}  // namespace
}  // namespace zogx::cpu
