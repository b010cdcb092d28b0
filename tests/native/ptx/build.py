""".cu files or PTX to a shared library that needs no GPU. Each step is cached by content."""

import functools
import hashlib
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.native.ptx.emit import translate
from tests.native.ptx.parse import Refused

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CACHE = ROOT / "build/ptx"

# The flags of csrc/cuda/library.cmake, stopping at the PTX for sm_90.
HOST = ["-Xcompiler", "-fPIC,-fvisibility=hidden,-ffp-contract=off"]
NVCC = ["nvcc", "-std=c++17", "-O3", "-fmad=false", *HOST, "-c"]
TARGET = "-gencode=arch=compute_90,code=compute_90"
STAND_IN = [
    "nvcc",
    "-std=c++17",
    "-O2",
    *HOST,
    "-Xcompiler",
    "-Wall,-Wextra,-march=x86-64-v3",
    "-c",
]
# Optimising the translation takes longer than it saves.
TRANSLATED = ["g++", "-std=c++17", "-O0", "-fwrapv", "-fno-strict-aliasing", "-fPIC", "-w", "-c"]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{(result.stdout + result.stderr)[:6000]}")
    return result.stdout


@functools.cache
def tool_versions():
    return run("nvcc", "--version") + run("g++", "--version")


def cached(name, inputs, make):
    """The folder that `make` fills, which is made once for each content of the files `inputs`."""
    digest = hashlib.sha256(tool_versions().encode())
    for path in (Path(__file__), *inputs):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    folder = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            (made := Path(scratch, "made")).mkdir()
            make(made)
            if not folder.exists():  # another process may have been quicker
                made.rename(folder)
    return folder


def with_headers(source, include):
    files = [source]
    for file in files:
        for name in re.findall(r'#\s*include\s*"([^"]+)"', file.read_text()):
            near = (folder / name for folder in (file.parent, include))
            files += [
                path for path in map(Path.resolve, near) if path.exists() and path not in files
            ]
    return files


def compile_cuda(source):
    """Returns nvcc's host object and its PTX. Headers are sought from the folder's parent."""
    include = source.parent.parent

    def make(folder):
        with tempfile.TemporaryDirectory(dir=folder) as kept:
            keep = ["--keep", "--keep-dir", kept]
            run(*NVCC, TARGET, *keep, f"-I{include}", source, "-o", folder / "host.o")
            Path(kept, f"{source.stem}.ptx").rename(folder / "device.ptx")

    folder = cached(f"{source.stem}-nvcc", with_headers(source, include), make)
    return folder / "host.o", folder / "device.ptx"


def kernel_names(source):
    return re.findall(r"\.entry\s+([\w$]+)", compile_cuda(source)[1].read_text())


def compile_ptx(name, ptx):
    def make(folder):
        try:
            (folder / "device.cpp").write_text(translate(ptx.read_text()))
        except Refused as problem:
            raise Refused(f"{ptx}: {problem}") from None
        run(*TRANSLATED, f"-I{HERE}", folder / "device.cpp", "-o", folder / "device.o")

    inputs = [ptx, HERE / "machine.h", *sorted(HERE.glob("*.py"))]
    return cached(f"{name}-translated", inputs, make) / "device.o"


def compile_kernels(source):
    host, ptx = compile_cuda(source)
    return [host, compile_ptx(source.stem, ptx)]


def compile_stand_in(source):
    def make(folder):
        run(*STAND_IN, source, "-o", folder / "part.o")

    return [cached(f"stand-in-{source.stem}", with_headers(source, HERE), make) / "part.o"]


def library(sources=ROOT / "csrc/cuda"):
    """The path of a library with the entry points of the folder's .cu files."""
    files = sorted(sources.glob("*.cu"))
    with ThreadPoolExecutor(2) as pool:
        tasks = [pool.submit(compile_kernels, file) for file in files]
        tasks += [pool.submit(compile_stand_in, file) for file in sorted(HERE.glob("*.cpp"))]
        objects = [path for task in tasks for path in task.result()]
    names = [name for file in files for name in kernel_names(file)]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise Refused(f"kernels are found by name, and two files have {min(repeated)}")
    return linked(objects)


def library_of_ptx(ptx):
    """The path of a library with the kernels of a PTX file, for `ptx_launch`."""
    parts = [path for file in sorted(HERE.glob("*.cpp")) for path in compile_stand_in(file)]
    return linked([compile_ptx(ptx.stem, ptx), *parts])


def linked(objects):
    def make(folder):
        # -Bsymbolic, so that a real CUDA runtime in the same process does not take the calls.
        flags = ["-shared", "-Wl,--no-undefined,-Bsymbolic"]
        run("g++", *flags, *objects, "-o", folder / "libzogx_cuda.so")

    return cached("library", objects, make) / "libzogx_cuda.so"
