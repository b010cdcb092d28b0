"""Jobs for run_jobs.cpp whose back ends add in different orders.

Their numbers are chosen so that each sum is exact in any order, and so they too must give the bits.
"""

import itertools

import numpy as np

from tests import reference
from tests.native.memory import NULL, SEED, Memory, pack, stored


def sixteenths(random, *shape):
    return (random.integers(-9, 10, shape) / 16).astype(np.float32)


class LayerJob(Memory):
    def __init__(self, rows, inputs, outputs, transposed, has_bias):
        super().__init__(f"layer {rows, inputs, outputs, transposed}")
        members, matrix = 3, (outputs, inputs) if transposed else (inputs, outputs)
        shapes = (rows, inputs), matrix, (1, outputs)
        x, weight, bias = (sixteenths(self.random, members, *shape) for shape in shapes)
        fields = [
            (*self.buffer(x), rows * inputs, inputs, 1),
            (
                *self.buffer(weight),
                inputs * outputs,
                *((1, inputs) if transposed else (outputs, 1)),
            ),
            (*self.buffer(bias), outputs, 0, 1) if has_bias else (*NULL, 0, 0, 0),
        ]
        out = x @ (weight.swapaxes(1, 2) if transposed else weight) + (bias if has_bias else 0)
        fields.append(self.buffer(np.ones_like(out), out))
        self.finish(pack(2, members, rows, inputs, outputs, *fields))


class NormJob(Memory):
    """Each vector is its mean plus or minus 1, so that with an eps of 3 the divisor is 2."""

    def __init__(self, rows, width, centres, has_shift):
        super().__init__(f"norm {rows, width, centres, has_shift}")
        signs = self.random.permuted(np.tile([1, -1], (3, rows, width // 2)), axis=2)
        x = np.float32(signs + centres * self.random.integers(-999, 999, (3, rows, 1)))
        scale, shift = sixteenths(self.random, 2, 3, 1, width)
        out = np.float32(signs) / 2 * scale + (shift if has_shift else -0.0)
        fields = self.buffer(x), self.buffer(scale), self.buffer(shift) if has_shift else NULL
        self.finish(
            pack(3, 3, rows, width, centres, 3.0, *fields, self.buffer(np.ones_like(x), out))
        )


class LowRankLayerJob(Memory):
    """Beside draws other than 1 and -1, a vector has one element that is not 0, a power of two."""

    def __init__(self, dtype, distribution, sizes, rank, sides, first, transposed, has_bias):
        super().__init__(
            f"low-rank layer {dtype, distribution, sizes, rank, sides, first, transposed}"
        )
        (members, rows, inputs, outputs), wide = sizes, reference.compute_type(dtype)
        x = sixteenths(self.random, members * rows, inputs).astype(wide)
        if distribution != "rademacher":
            x = -0.5 * np.eye(inputs, dtype=wide)[self.random.integers(inputs, size=len(x))]
        before = reference.rounded(self.random.normal(size=(len(x), outputs)), dtype)
        after, scale, bias_scale = before.copy(), 0.3, 0.7 * has_bias
        for member in range(members):
            k, side = divmod(first + member, sides)
            shape, sign = (inputs, outputs) if transposed else (outputs, inputs), wide(1 - 2 * side)
            left, right = reference.factors(shape, rank, SEED, k, distribution, leaf=4)
            along_inputs, along_outputs = (left, right) if transposed else (right, left)
            part = slice(member * rows, (member + 1) * rows)
            terms = [
                (wide(scale) * (x[part] @ a)[:, None], b)
                for a, b in zip(along_inputs, along_outputs)
            ]
            terms += [
                (wide(bias_scale), reference.noise(outputs, SEED, k, distribution, 6))
            ] * has_bias
            for weight, z in terms:
                after[part] = reference.fma(sign * weight, z, after[part])
        noise = SEED, reference.DISTRIBUTIONS.index(distribution), 4, 6, rank, sides, transposed
        out = self.buffer(stored(before, dtype), stored(reference.rounded(after, dtype), dtype))
        tensors = reference.DTYPES.index(dtype), self.buffer(stored(x, dtype)), out
        self.finish(pack(4, noise, first, sizes, scale, bias_scale, *tensors))


class SlopesJob(Memory):
    """A width of 0 stands for a scalar. Some outputs are infinite, where no gradient comes in."""

    def __init__(self, dtype, method, rows, width):
        super().__init__(f"slopes {dtype, method, rows, width}")
        (baseline, sides), is_scalar, width = reference.METHODS[method], not width, width or 1
        outputs = sixteenths(self.random, baseline + 5 * sides, rows, width)
        incoming = sixteenths(self.random, rows, width).astype(np.float64)
        points = outputs[baseline:].astype(np.float64)
        differences = (
            (points[::2] - points[1::2]) / 2 if sides == 2 else points - baseline * outputs[0]
        )
        if is_scalar:
            weights = differences[..., 0] * (incoming[0, 0] / 0.7 * 1.3)
        else:
            sums = np.add.reduceat(differences * incoming, range(0, width, 2**15), axis=2)
            weights = (sums + 0.0) * (1 / 0.7 * 1.3)
            outputs[:, incoming == 0] = np.inf
        layout = 5, rows, width, baseline, sides, is_scalar, reference.DTYPES.index(dtype)
        tensors = self.buffer(stored(outputs, dtype)), self.buffer(incoming)
        self.finish(
            pack(5, layout, *tensors, 0.7, 1.3, self.buffer(np.ones_like(weights), weights))
        )


def layer_jobs():
    both = False, True
    jobs = [LayerJob(*x) for x in itertools.product((1, 6), (1, 5, 37), (1, 19, 150), both, both)]
    jobs += [NormJob(*x) for x in itertools.product((1, 11), (2, 22, 150), both, both)]
    for dtype, distribution in itertools.product(reference.DTYPES, reference.DISTRIBUTIONS):
        # The members, rows, inputs and outputs; then the rank, the sides and the first member.
        for sizes, *layout in (
            ((4, 1, 5, 3), 1, 2, 0),
            ((3, 37, 19, 45), 2, 2, 5),  # it begins in the middle of a pair
            ((2, 3, 2300, 13), 4, 1, 7),  # more inputs than a tile has
            ((2, 1, 7, 8300), 3, 2, 1),  # more outputs than a block takes
        ):
            flags = len(jobs) % 3 == 0, len(jobs) % 5 < 3
            jobs.append(LowRankLayerJob(dtype, distribution, sizes, *layout, *flags))
    for dtype, method in itertools.product(reference.DTYPES, reference.METHODS):
        jobs += [SlopesJob(dtype, method, *x) for x in ((1, 0), (7, 1), (3, 29), (1, 4500))]
    jobs.append(SlopesJob("bfloat16", "antithetic", 2, 2**16 + 9))
    return jobs
