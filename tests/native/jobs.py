"""Jobs for run_jobs.cpp, each with the memory that the reference says it should leave."""

import functools
import itertools

import numpy as np

from tests import reference
from tests.native.layer_jobs import layer_jobs
from tests.native.memory import NULL, SEED, Memory, pack, stored

RULES = {
    "assign": (),
    "add": (),
    "sgd": (0.1, 0.01),
    "momentum": (0.1, 0.0, 0.9),
    "adam": (0.05, 0.999, 0.9, 0.99, 3.0, 1e-8),
}
WEIGHT_SCALE = -0.25  # a power of two, so that dividing by it first loses nothing


class Job(Memory):
    """A layout is a shape, strides, a shift in memory and an offset in the stream."""

    def __init__(self, dtype, distribution, layouts, *, rank=0, indirect=False, **kind):
        super().__init__(f"{dtype} {distribution} {layouts[:2]} rank={rank} {kind}")
        self.dtype, self.distribution, self.rank = dtype, distribution, rank
        self.rule, self.points = kind.get("rule"), kind.get("points", 1)
        self.reads, self.enabled = kind.get("reads", True), kind.get("enabled", True)
        self.mirrored, self.skipped = kind.get("mirrored", False), kind.get("skipped", 0)
        self.samples = kind.get("samples", -(-(self.points + self.skipped) // (1 + self.mirrored)))
        self.rows, self.row_size = kind.get("rows", (1, 0))
        self.weights = self.random.normal(size=self.samples * self.rows)
        self.weights[1::5] = 0
        self.by_element, self.squares = kind.get("by_element", False), kind.get("squares", False)
        self.second_weights = self.random.normal(size=self.samples * self.squares)
        self.second_weights[1::3] = 0
        self.factors = (*NULL, *NULL, 0, 0, 0, 0.0)
        pieces = [self.piece(leaf, *layout) for leaf, layout in enumerate(layouts)]

        seed = (0, self.buffer(np.array([SEED], np.uint64))) if indirect else (SEED, NULL)
        # Gumbel noise has its draws in points, and its scores in sums.
        is_gumbel = distribution == "gumbel"
        table = self.buffer(reference.gumbel_tables()[bool(self.rule)]) if is_gumbel else NULL
        number = reference.DISTRIBUTIONS.index("uniform" if is_gumbel else distribution)
        noise = pack(*seed, 0, number, 5, self.samples, table)
        rest = self.sums_fields(indirect) if self.rule else self.points_fields(indirect)
        batch = pack(reference.DTYPES.index(dtype), len(pieces)) + b"".join(pieces)
        self.finish(pack(bool(self.rule)) + noise + rest + batch)

    def points_fields(self, indirect):
        scale = (0.0, self.buffer(np.array([0.3]))) if indirect else (0.3, NULL)
        return pack(self.factors, *scale, self.points, self.mirrored, self.skipped, self.by_element)

    def sums_fields(self, indirect):
        weights = np.concatenate([self.weights, self.second_weights]) / WEIGHT_SCALE
        inline = len(weights) <= 16 and not indirect
        return pack(
            self.rank,
            NULL if inline else self.buffer(weights),
            (*(weights.tolist() if inline else ()), *[0.0] * 16)[:16],
            WEIGHT_SCALE,
            (1.0, *self.buffer(np.array([float(self.enabled)]))),
            list(RULES).index(self.rule),
            (*RULES[self.rule], *[0.0] * 8)[:8],
            self.squares,
            self.rows,
            self.row_size,
        )

    def matrix(self, shape, offset):
        """The matrix whose last rows a low-rank piece is."""
        return (shape[0] + offset // shape[1], shape[1]) if self.rank else (0, 0)

    def drawer(self, leaf, shape, offset):
        count, address = int(np.prod(shape)), {"distribution": self.distribution, "leaf": leaf}
        if self.distribution == "gumbel":
            return lambda k: reference.gumbel(count, SEED, 5 + k, leaf, offset)[bool(self.rule)]
        if not self.rank:
            return lambda k: reference.noise(count, SEED, 5 + k, offset=offset, **address)
        whole = self.matrix(shape, offset)
        if not self.rule:  # sums draw their own factors
            samples = range(5, 5 + self.samples)
            pairs = [reference.factors(whole, self.rank, SEED, k, **address) for k in samples]
            left, right = (self.buffer(np.stack(side)) for side in zip(*pairs))
            self.factors = (*left, *right, self.rank, *whole, self.rank**-0.5)
        return lambda k: reference.low_rank_noise(whole, self.rank, SEED, 5 + k, **address)[offset:]

    def piece(self, leaf, shape, strides, shift, offset):
        places = shift + np.tensordot(strides, np.indices(shape), 1).ravel()
        span, count, dtype = int(places.max()) + 1, len(places), self.dtype
        memory = reference.rounded(self.random.normal(size=span * self.points), dtype)
        x, draw, result = memory[places], self.drawer(leaf, shape, offset), memory.copy()
        source, moments = None, [NULL, NULL]
        if self.rule:
            result[places], moments = self.summed(x, draw, leaf, offset)
        else:
            x = x if self.reads else np.full_like(x, -0.0)
            source = self.buffer(stored(memory[:span], dtype), shift=shift) if self.reads else NULL
            sigma = self.random.random(count).astype(x.dtype) if self.by_element else 0.3
            moments[0] = self.buffer(sigma) if self.by_element else NULL
            for row in range(self.points):
                k, side = divmod(row + self.skipped, 1 + self.mirrored)
                scale = -sigma if side else sigma
                result[row * span + places] = reference.perturb(x, scale, draw(k), dtype)
        out = self.buffer(stored(memory, dtype), stored(result, dtype), shift)
        source = source or (NULL if self.rule == "assign" else out)
        head = pack(source, out, *moments, count, offset, span, leaf, self.matrix(shape, offset))
        if np.array_equal(places, shift + np.arange(count)):
            return head + pack(0)
        steps = (*strides[::-1], 0, 0, 0)[:4]
        return head + pack(1, (*shape[::-1], 1, 1, 1)[:4], steps, steps)

    def summed(self, x, draw, leaf, offset):
        if self.row_size:
            z, rows = (
                list(map(draw, range(self.samples))),
                (offset + np.arange(len(x))) // self.row_size,
            )
            total = np.zeros_like(x)
            for row in np.unique(rows):
                part, weights = rows == row, self.weights[row :: self.rows]
                total[part] = reference.weighted_sum(
                    weights, [y[part] for y in z].__getitem__, part.sum(), self.dtype
                )
        else:
            total = reference.weighted_sum(self.weights, draw, len(x), self.dtype)
        if self.squares:
            square = lambda k: draw(k).astype(x.dtype) ** 2  # noqa: E731
            second = reference.weighted_sum(self.second_weights, square, len(x), self.dtype)
            return total, [self.buffer(np.ones_like(second), second), NULL]
        if self.rule in ("assign", "add"):
            value = total if self.rule == "assign" else x + total
            return reference.rounded(value, self.dtype), [NULL, NULL]
        count = list(RULES).index(self.rule) - 2
        before = after = [self.random.random(len(x)).astype(x.dtype) for _ in range(count)]
        if self.enabled:
            x, after = reference.apply_rule(self.rule, RULES[self.rule], x, total, before)
            x = reference.rounded_randomly(x, self.dtype, SEED, leaf, offset)
        return x, [*map(self.buffer, before, after), NULL, NULL][:2]


def flat(count, shift=0, offset=0):
    return (count,), (1,), shift, offset


LAYOUTS = [
    *(flat(count) for count in (1, 7, 8, 129, 4096, 17_000)),
    flat(9000, shift=1),
    flat(9000, shift=3, offset=3),
    *(flat(4500, offset=edge - 2003) for edge in (2**31, 2**32, 2**35, 2**39)),
    flat(8200, offset=2**56 - 8200),
    ((70, 61), (1, 70), 0, 5),
    ((9, 530), (1, 9), 1, 0),
    ((2, 3, 5, 40), (1000, 41, 130, 1), 2, 0),
]
SMALL = [flat(5), flat(70, shift=1, offset=2**35 - 21), ((3, 9), (1, 4), 0, 0)]
# Whole tiles and parts of them, with rows that are aligned and rows that are not.
MATRICES = [((70, 136), (136, 1), 0, 0), ((9, 16), (16, 1), 0, 48), ((3, 131), (131, 1), 1, 0)]
# The rows and their size, a layout that holds them or their last part, and the samples.
BY_ROWS = [
    ((1, 5), flat(5), 70),
    ((9, 1), flat(9), 1),
    ((230, 20), flat(4600), 3),
    ((2, 4500), flat(8000, shift=1, offset=1000), 2),
    ((7, 9), ((7, 9), (1, 7), 0, 0), 33),
]
MANY = [flat(i + 1) if i % 4 and i < 90 else ((2, i + 1), (1, 2), 0, i) for i in range(110)]


@functools.cache
def all_jobs():
    jobs = []
    for dtype, distribution in itertools.product(reference.DTYPES, reference.DISTRIBUTIONS):
        job = functools.partial(Job, dtype, distribution)
        jobs += [job(LAYOUTS), job(LAYOUTS, reads=False), job(LAYOUTS, indirect=True)]
        jobs += [job(LAYOUTS, points=4, mirrored=True, skipped=1), job(SMALL, points=70)]
        jobs += [job(SMALL, mirrored=True, skipped=1), job(SMALL, points=3, reads=False)]
        jobs += [job(LAYOUTS, rule=rule, samples=3) for rule in RULES]
        jobs += [job(SMALL, rule="add", samples=n, indirect=True) for n in (1, 32, 33, 200)]
        jobs += [job(SMALL, rule="adam", samples=70), job(SMALL, rule="adam", enabled=False)]
        for rank, layout in ((1, ((45, 203), (203, 1), 0, 0)), (3, ((7, 5), (1, 7), 0, 15))):
            jobs += [job([layout], rank=rank), job([layout], rank=rank, points=3, mirrored=True)]
            jobs += [job([layout], rank=rank, rule="momentum", samples=n) for n in (2, 40)]
        jobs += [
            job(MATRICES, rank=1, rule="adam", samples=35),
            job(MATRICES, rank=5, rule="sgd", samples=7),
        ]
        jobs += [job(MATRICES, rank=rank, rule="assign", samples=3) for rank in (1, 2)]
        pairs = {"points": 4, "mirrored": True, "skipped": 1}
        jobs += [job(LAYOUTS, by_element=True), job(LAYOUTS, by_element=True, **pairs)]
        if dtype in ("float32", "float64"):
            both = functools.partial(job, rule="assign", squares=True)
            jobs += [both(LAYOUTS, samples=3), both([*SMALL, flat(300)], samples=70)]
        jobs.append(job([flat(8300, offset=1000)], rule="sgd", samples=66))
    jobs += [Job("float32", "normal", MANY), Job("bfloat16", "normal", MANY, rule="sgd")]
    # A step that is not taken, in the kernels for large tensors and for low rank.
    untaken = functools.partial(Job, "bfloat16", "normal", rule="adam", enabled=False)
    jobs += [untaken(LAYOUTS), untaken(MATRICES, rank=1)]
    # More blocks of samples than a CUDA block has threads, and then more groups than a GPU has.
    jobs.append(Job("float32", "normal", [flat(20)], rule="add", samples=20_000))
    jobs.append(Job("float32", "rademacher", [flat(2**21 + 5)], rule="add", samples=34))
    for dtype in reference.DTYPES:
        job = functools.partial(Job, dtype, "gumbel")
        jobs += [job(LAYOUTS), job(SMALL, points=70)]
        for distribution, (rows, layout, samples) in itertools.product(
            (*reference.DISTRIBUTIONS, "gumbel"), BY_ROWS
        ):
            jobs.append(
                Job(dtype, distribution, [layout], rule="assign", rows=rows, samples=samples)
            )
    return jobs + layer_jobs()
