"""A step on distilgpt2's architecture under FSDP2: torchrun --nproc-per-node 2 -m bench.sharded"""

from __future__ import annotations

import argparse
import ctypes
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

from bench.harness import Run, resident, trim
from bench.language import BARE, step, two_passes

_MMAP_THRESHOLD = -3  # for mallopt


def peak(make: Callable[[], Run], before: int) -> int:
    """With the shards and all that the run keeps, and without the loaded code."""
    trim()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    run = make()
    run()
    run()
    return resident("VmHWM") - before


def contenders(layers: int, vocabulary: int) -> tuple[dict[str, Callable[[], Run]], int]:
    """And the bytes of this rank's shard."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=layers, vocab_size=vocabulary, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.transformer.h, model):
        fully_shard(unit, mesh=mesh)
    size = sum(param.to_local().nbytes for param in model.parameters())
    tokens = torch.randint(vocabulary, (4, 32))

    def closure() -> torch.Tensor:
        model.reshard()  # as any new weights would need
        return model(tokens, labels=tokens).loss

    def ours(memory: str) -> Run:
        model.reshard()
        together = {"process_group": dist.group.WORLD, "parallel": "data"}
        return step(model, closure, memory=memory, distribution="rademacher", **together)

    makers = {"inference": lambda: ours("inference"), "copy": lambda: ours("copy")}
    return {BARE: lambda: two_passes(model, closure), **makers}, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--vocabulary", type=int, default=50257)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo")
    for make in contenders(1, 64)[0].values():  # loads the code
        make()()
    trim()
    before = resident("VmRSS")
    makers, shard = contenders(args.layers, args.vocabulary)

    runs, times = {name: make() for name, make in makers.items()}, {name: [0.0] for name in makers}
    for _ in range(args.rounds + 1):
        for name, run in runs.items():
            dist.barrier()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    del runs, run
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 17)  # glibc then gives large blocks back
    found: dict[str, object] = {"rank": dist.get_rank(), "shard MB": round(shard / 1e6)}
    for name, make in makers.items():
        own, bare = times[name][2:], times[BARE][2:]
        found[name] = {
            "seconds": round(statistics.median(own), 3),
            "of two passes": round(statistics.median(a / b for a, b in zip(own, bare)), 3),
            "peak MB": round(peak(make, before) / 1e6),
        }
    print(json.dumps(found) + "\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
