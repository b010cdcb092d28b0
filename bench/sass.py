"""Counts the instructions of the CUDA kernels' hot paths, where there is no GPU to time them.

nvcc -std=c++17 -O3 -fmad=false -arch=sm_90 -cubin -Icsrc csrc/cuda/launch.cu -o build/k.cubin
cuobjdump -sass build/k.cubin | c++filt | python -m bench.sass
"""

from __future__ import annotations

import re
import sys

Code = list[tuple[int, str]]
THREAD_ELEMENTS = {"float": 16, "BFloat16": 32}


def kernels(text: str) -> dict[str, Code]:
    found = {}
    for part in text.replace("zogx::", "").split("Function : ")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ;", part)
        found[re.findall(r"\w+_kernel<[^>]*>", part)[0]] = [(int(a, 16), op) for a, op in lines]
    return found


def streaming_path(code: Code) -> Code:
    """From the first 16-byte load to the exit, of the path that has four loads and four stores."""
    for start, (_, op) in enumerate(code):
        if "LDG.E.128" in op:
            stop = next(
                i for i in range(start, len(code)) if code[i][1] == "EXIT" or i + 1 == len(code)
            )
            ops = [op for _, op in code[start:stop]]
            if all(sum(kind in op for op in ops) == 4 for kind in ("LDG.E.128", "STG.E.128")):
                return code[start:stop]
    raise ValueError("there is no such path")


def sample_loop(code: Code) -> Code:
    """The shortest loop that holds Philox's multiplications."""
    jumps = ((at, re.search(r"BRA.*0x([0-9a-f]+)", op)) for at, op in code)
    loops = [[line for line in code if int(to[1], 16) <= line[0] <= at] for at, to in jumps if to]
    return min((loop for loop in loops if sum("IMAD.WIDE" in op for _, op in loop) > 9), key=len)


def main() -> None:
    found = kernels(sys.stdin.read())
    for distribution in ("Normal", "Rademacher"):
        for dtype, elements in THREAD_ELEMENTS.items():
            name = f"points_kernel<{dtype}, {distribution}>"
            print(f"{name}: {len(streaming_path(found[name])) / elements:.1f} an element")
        name = f"sums_kernel<float, {distribution}>"
        print(f"{name}: {len(sample_loop(found[name])) / 8:.1f} an element and sample")


if __name__ == "__main__":
    main()
