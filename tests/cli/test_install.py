"""The build's choices, and what a broken install says. tests/release.py installs for real."""

import ctypes
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, python
from zogx import kernels


def test_the_report_checks_every_instruction_set():
    report = python("-m", "zogx", ZOGX_CPU="scalar").stdout
    assert "instruction set: scalar" in report and "CUDA architectures: " in report
    for name in kernels.library.instruction_sets():
        assert f"known answers on cpu ({name}): 36 ok" in report


def test_an_unknown_instruction_set_is_named():
    result = python("-c", "import zogx", check=False, ZOGX_CPU="sse")
    assert "ImportError: ZOGX_CPU is 'sse', but this processor runs" in result.stderr


@pytest.mark.parametrize("content", [None, b"not a library"])
def test_a_broken_install_says_how_to_rebuild(tmp_path, content):
    shutil.copytree(ROOT / "zogx", tmp_path / "zogx", ignore=shutil.ignore_patterns("*.so"))
    if content:
        (tmp_path / "zogx/_C.so").write_bytes(content)
    # An editable install's finder would supply the real library.
    code = (
        "import sys, torch; sys.meta_path[:] = [f for f in sys.meta_path if 'edit' not in str(f)]"
    )
    last = python("-c", f"{code}; import zogx", check=False, cwd=tmp_path).stderr.splitlines()[-1]
    assert last.startswith("ImportError: zogx's compiled library") and "pip install" in last


@pytest.mark.slow
def test_an_unusable_nvcc_gives_a_cpu_build_that_says_why(tmp_path):
    for name in ("csrc", "zogx"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'error: unsupported \"GNU\" version; too new' >&2\nexit 1\n")
    nvcc.chmod(0o755)

    def build(choice, cards=""):
        settings = {"CUDACXX": str(nvcc), "ZOGX_CUDA": choice, "ZOGX_CUDA_ARCHITECTURES": cards}
        return python("setup.py", "build_ext", "--inplace", cwd=tmp_path, check=False, **settings)

    assert "ZOGX_CUDA=1 demands the CUDA kernels" in build("1").stderr
    assert ("found no GPU" in build("1", "native").stderr) != torch.cuda.is_available()
    assert build("").returncode == 0
    report = python("-m", "zogx", cwd=tmp_path).stdout
    assert "CUDA architectures: none" in report and 'unsupported "GNU" version; too new' in report


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built on Linux only")
def test_where_there_is_nvcc_the_library_is_built_and_loads_without_a_gpu():
    assert "sm_90" in kernels.library.cuda_architectures, kernels.library.cuda_problem
    entries = re.findall(r"\b(zogx_cuda_\w+)\(", (ROOT / "csrc/cuda/launch.h").read_text())
    library = ctypes.CDLL(str(Path(kernels.library.__file__).with_name("libzogx_cuda.so")))
    assert entries and all(hasattr(library, name) for name in entries)
