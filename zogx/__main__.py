"""Reports how zogx was built, and checks the known answers on every device present."""

from __future__ import annotations

import platform
import sys

import torch

import zogx
from zogx import _native, _self_check


def _check(name: str, device: torch.device) -> bool:
    total = len(_self_check.known_answers())
    try:
        wrong = _self_check.count_wrong(device)
    except RuntimeError as error:
        print(f"known answers on {name}: FAILED: {error}")
        return False
    print(f"known answers on {name}: {f'{wrong} of {total} WRONG' if wrong else f'{total} ok'}")
    return not wrong


def _main() -> int:
    library = _native.library
    print(f"zogx {zogx.__version__}, built with {library.compiler}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}")
    print(f"instruction set: {library.instruction_set()}, {torch.get_num_threads()} threads")
    print(f"CUDA architectures: {library.cuda_architectures or 'none'}")
    if _native.cuda_problem or not torch.cuda.is_available():
        print(f"CUDA is not in use: {_native.cuda_problem or 'torch finds no GPU.'}")

    results = []
    for name in library.instruction_sets():
        library.select_instruction_set(name)
        results.append(_check(f"cpu ({name})", torch.device("cpu")))
    for index in range(0 if _native.cuda_problem else torch.cuda.device_count()):
        name = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
        results.append(_check(name, torch.device("cuda", index)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(_main())
