"""noise, perturb and accumulate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import zogx
from bench.harness import Case, Config, Run, Setup
from bench.peers import generators

TORCH, LIMIT, TRITON = "normal_ + add", "memory limit", "Triton tl.randn"


def on_pair(
    make: Callable[[Tensor, Tensor], Run], count: int, dtype: torch.dtype = torch.float32
) -> Setup:
    def setup(config: Config) -> Run:
        x = torch.randn(config.size(count), dtype=dtype, device=config.device)
        return make(x, x.clone())

    return setup


def perturb(x: Tensor, out: Tensor, distribution: str = "normal") -> Run:
    return lambda: zogx.perturb(x, 1, 0.1, distribution=distribution, out=out)


def perturb_cases(gpu: bool, count: int, size: str) -> Iterator[Case]:
    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        pair, moved = partial(on_pair, count=count, dtype=dtype), 2 * count * dtype.itemsize
        peers, limit = (
            {TORCH: pair(generators.draw_then_add)},
            {LIMIT: pair(generators.memory_limit)},
        )
        if gpu:
            peers = rademacher_peers = limit | peers | {TRITON: pair(generators.triton_randn)}
            rademacher_targets = {LIMIT: 0.9 if label == "fp32" else 0.7}
            targets = rademacher_targets | ({} if label == "fp32" else {TRITON: 1})
        else:
            targets, rademacher_peers, rademacher_targets = {TORCH: 8}, limit, {LIMIT: 0.9}
            if label == "fp32":
                peers["torch.compile"] = pair(generators.compiled)
        case = partial(Case, moved=moved, in_check=True)
        yield case(f"perturb, normal, {size} {label}", pair(perturb), peers, targets)
        ours = pair(partial(perturb, distribution="rademacher"))
        yield case(
            f"perturb, rademacher, {size} {label}", ours, rademacher_peers, rademacher_targets
        )


def accumulate_case(distribution: str, samples: int, count: int, size: str, target: float) -> Case:
    weights = [(-1) ** k / (k + 1) for k in range(samples)]
    peer = "normal_ + add_" if distribution == "normal" else "bernoulli_ + add_"

    def ours(_: Tensor, out: Tensor) -> Run:
        return lambda: zogx.accumulate(out, 1, weights, distribution=distribution)

    def theirs(_: Tensor, out: Tensor) -> Run:
        return generators.draw_then_add_each(out, weights, distribution)

    name = f"accumulate, {distribution}, {size} x {samples} samples"
    peers, rounds = {peer: on_pair(theirs, count)}, 3 if samples * count > 2**29 else None
    return Case(name, on_pair(ours, count), peers, {peer: target}, rounds=rounds, in_check=True)


def listed(tensors: int, count: int) -> Setup:
    def setup(config: Config) -> Run:
        x = [torch.ones(config.size(count), device=config.device) for _ in range(tensors)]
        out = [torch.zeros_like(tensor) for tensor in x]
        return lambda: zogx.perturb(x, 1, 0.1, out=out)

    return setup


def cases(gpu: bool) -> Iterator[Case]:
    count, size = (2**30, "1G") if gpu else (2**24, "16M")
    yield from perturb_cases(gpu, count, size)
    yield accumulate_case("normal", 16, count, size, 3 if gpu else 10)
    yield accumulate_case("rademacher", 64, count, size, 0 if gpu else 50)
    if gpu:  # it has a kernel of its own for few elements
        yield accumulate_case("normal", 20_000, 4096, "4K", 0)
    whole, name = {"one tensor of 1M": listed(1, 10**6)}, "perturb, 1,000 tensors of 1,000"
    yield Case(name, listed(1000, 1000), whole, dict.fromkeys(whole, 0.4))
    small = {TORCH: on_pair(generators.draw_then_add, 100)}
    yield Case("perturb, one tensor of 100", on_pair(perturb, 100), small, {TORCH: 1})
    if not gpu:
        ours = on_pair(lambda x, _: lambda: zogx.noise(x, 1), 2**16)
        mkl = {"MKL SFMT": on_pair(lambda _, out: generators.mkl_normal(out), 2**16)}
        yield Case("noise, normal, 64K, one thread", ours, mkl, {"MKL SFMT": 3}, threads=1)
