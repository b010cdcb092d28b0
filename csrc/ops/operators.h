// The operators. They are private: zogx's Python functions are the interface. schemas.cpp gives
// them to torch's dispatcher, and direct.cpp to Python.
#pragma once

#include "ops/operand.h"

namespace zogx::ops {

// noise.cpp

// out = z
void noise(const Tensors& out, int64_t seed, MaybeTensor seed_at, int64_t sample,
           int64_t distribution, const Integers& leaves, const Integers& offsets);

// out = x + scale * z, in place if x is empty
void perturb(const Tensors& out, const Tensors& x, int64_t seed, MaybeTensor seed_at, double scale,
             MaybeTensor scale_at, int64_t sample, int64_t distribution, const Integers& leaves,
             const Integers& offsets);

// out += sum of weights[k] * z[first_sample + k], or = if `assign`
void accumulate(const Tensors& out, int64_t seed, MaybeTensor seed_at, const Reals& weights,
                MaybeTensor weights_at, int64_t first_sample, int64_t distribution,
                const Integers& leaves, const Integers& offsets, bool assign);

// out[p] = x + scale * z[first + p], or without x if that is empty. Mirrored points go +z[0],
// -z[0], +z[1]... With `rows` = 0, out has no axis of points and takes one. `sigmas`, if given, has
// a scale for each element. With a `table`, a draw is its entry at the uniform noise's 16 bits.
void stack(const Tensors& out, const Tensors& x, int64_t seed, double scale, int64_t first,
           int64_t rows, bool mirrored, int64_t distribution, int64_t purpose,
           const Integers& leaves, const Integers& offsets, const Tensors& factors,
           const Tensors& sigmas, MaybeTensor table);

// out = rule(x, sum of weight_scale * weights[k] * z[k]), in place if x is empty, and = x if the
// first number of `enabled` is 0. Matrices get noise of `low_rank`, unless that is 0. A shard of
// one is at its offset in a matrix of its height.
void update(const Tensors& out, const Tensors& x, const Tensors& moments, int64_t seed, Ref weights,
            double weight_scale, MaybeTensor enabled, int64_t rule, const Reals& coefficients,
            int64_t distribution, int64_t low_rank, const Integers& leaves, const Integers& offsets,
            const Integers& heights);

// With K samples, first = sum of weights[k] * z[k], and second = sum of weights[K + k] * z[k]^2.
void both_sums(const Tensors& first, const Tensors& second, int64_t seed, const Reals& weights,
               int64_t distribution, const Integers& leaves);

// out[r] = sum of weights[k][r] * z[k][r], where r runs over as many leading axes of `out` as
// `weights` has after its first. A `table` is as for `stack`.
void row_sums(Ref out, Ref seed, Ref weights, int64_t distribution, int64_t leaf,
              MaybeTensor table);

// Refuses what `update` would, and writes nothing. Each parameter has equally many moments.
void check_writable(const Tensors& params, const Tensors& moments);

// losses.cpp

// The directions' slopes, the Summary, the finite losses' mean, and a copy of the losses, all in
// fp64: see core/weighing.h.
std::tuple<Tensor, Tensor, Tensor, Tensor> weigh(Ref losses, int64_t baseline, int64_t sides,
                                                 bool maximize, int64_t nonfinite, int64_t top,
                                                 int64_t shaping, double limit);

// The weights of core/slopes.h. The rows are the first `row_axes` axes of `incoming`.
Tensor slopes(Ref outputs, Ref incoming, int64_t baseline, int64_t sides, int64_t row_axes,
              double divisor, double factor);

// layers.cpp. In all three, x is [..., input], and the members have equal runs of its vectors.

// x @ weight + bias in float32, with weight as [member, input, output], and bias as [member,
// vector, output] or with axes of length 1.
Tensor layer(Ref x, Ref weight, MaybeTensor bias);

// Normalises each vector in float32, and applies its member's scale and shift, which are [member,
// input]. It subtracts the mean if it `centres`.
Tensor norm(Ref x, Ref scale, MaybeTensor shift, bool centres, double eps);

// Adds the terms of core/low_rank_layer.h to `out`. Member -1 is the unperturbed one.
void add_low_rank(Ref out, Ref x, int64_t seed, int64_t distribution, int64_t rank, int64_t sides,
                  int64_t first_member, int64_t members, int64_t leaf, double sigma,
                  bool transposed, int64_t bias_leaf, double bias_sigma);

}  // namespace zogx::ops
