// Adds the members' low-rank terms to a layer's output. Both members of a pair share their draws.
#pragma once

#include "core/low_rank_layer.h"
#include "cpu/low_rank.h"
#include "cpu/reductions.h"

namespace zogx::cpu {
namespace {

constexpr int kFactorTile = 1024;

// A run of a vector in the compute type: its own memory, or else `buffer`.
template <class T>
auto* widened(T* from, int count, Compute<T>* buffer) {
  if constexpr (kIsHalf<T>) {
    int i = 0;
    for (; i + kWidth <= count; i += kWidth) store(buffer + i, load(from + i));
    for (; i < count; ++i) buffer[i] = widen(from[i]);
    return buffer;
  } else {
    return from;
  }
}

template <class T>
void low_rank_block(const LowRankLayerJob& job, const LowRankLayerJob::Block block) {
  using C = Compute<T>;
  alignas(64) float z[kMostFusedRank + 1][kFactorTile];
  alignas(64) C buffer[kFactorTile];
  C dots[kLayerBlock][kMostFusedRank];
  const int vectors = int(block.end - block.begin), terms = job.terms();
  for (int v = 0; v < vectors; ++v) memset(dots[v], 0, sizeof dots[v]);

  for (int64_t start = 0; start < job.inputs; start += kFactorTile) {
    const int count = int(smaller(kFactorTile, job.inputs - start));
    for (int j = 0; j < job.rank; ++j) {
      draw_factor(job.input_stream(block.sample), j * job.inputs + start, count, z[j]);
    }
    for (int v = 0; v < vectors; ++v) {
      const T* from = static_cast<const T*>(job.x) + (block.begin + v) * job.inputs + start;
      const C* x = widened(from, count, buffer);
      for (int j = 0; j < job.rank; ++j) {
        dots[v][j] += sum_of<C>(count, [](auto a, auto b) { return a * b; }, x, z[j]);
      }
    }
  }

  for (int64_t start = 0; start < job.outputs; start += kFactorTile) {
    const int count = int(smaller(kFactorTile, job.outputs - start));
    for (int j = 0; j < terms; ++j) {
      draw_factor(job.output_stream(block.sample, j), job.output_offset(j) + start, count, z[j]);
    }
    for (int v = 0; v < vectors; ++v) {
      T* to = static_cast<T*>(job.out) + (block.begin + v) * job.outputs + start;
      C* y = widened(to, count, buffer);
      const C sign = job.is_negative(block, block.begin + v) ? -1 : 1;
      for (int j = 0; j < terms; ++j) {
        const C weight = sign * (j < job.rank ? C(job.scale) * dots[v][j] : C(job.bias_scale));
        ZOGX_INDEPENDENT
        for (int i = 0; i < count; ++i) y[i] = fused(weight, C(z[j][i]), y[i]);
      }
      if constexpr (kIsHalf<T>) {
        int i = 0;
        for (; i + kWidth <= count; i += kWidth) store(to + i, load(y + i));
        for (; i < count; ++i) narrow(y[i], to[i]);
      }
    }
  }
}

// For the blocks [begin, end).
void run_low_rank_layer(const LowRankLayerJob& job, int64_t begin, int64_t end) {
  with_dtype(job.dtype, [&](auto type) {
    for (int64_t number = begin; number < end; ++number) {
      const auto block = job.block(number, kLayerBlock);
      if (block.begin < block.end) low_rank_block<decltype(type)>(job, block);
    }
  });
}

}  // namespace
}  // namespace zogx::cpu
