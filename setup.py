"""Builds the compiled libraries with CMake and ninja. The metadata is in pyproject.toml."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CUDA_LIBRARY = "libzogx_cuda.so"


def find_tool(name: str) -> str:
    # An environment's own tools count even if it is not activated.
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    if found is None:
        sys.exit(f"zogx needs {name} to build: pip install {name}")
    return found


def find_package(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def find_headers() -> dict[str, str]:
    torch = find_package("torch")
    if torch is None:
        sys.exit("zogx needs torch to build: pip install 'torch>=2.10'")
    # Conda keeps torch's headers and libraries in the prefix.
    homes = [torch, Path(sys.prefix)]
    includes = [h / "include" for h in homes if (h / "include/torch/csrc/stable/device.h").exists()]
    libraries = [h / "lib" for h in homes if any((h / "lib").glob("libtorch_cpu.*"))]
    if not includes or not libraries:
        sys.exit(f"the torch in {torch} is too old for zogx: pip install 'torch>=2.10'")
    python = [sysconfig.get_path("include")]
    if pybind11 := find_package("pybind11"):  # or else the copy among torch's headers serves
        python.append(str(pybind11 / "include"))
    return {
        "TORCH_INCLUDE_DIRS": str(includes[0]),
        "TORCH_LIBRARY_DIR": str(libraries[0]),
        "PYTHON_INCLUDE_DIRS": ";".join(python),
    }


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = [os.environ.get("CUDACXX"), home and f"{home}/bin/nvcc", "nvcc"]
    found = (shutil.which(place) for place in [*places, "/usr/local/cuda/bin/nvcc"] if place)
    return next(filter(None, found), None)


def usable_cards() -> str:
    """The compute capabilities of this machine's GPUs, if this torch can use them."""
    if not any(Path(find_headers()["TORCH_LIBRARY_DIR"]).glob("libtorch_cuda.*")):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return ""


def cuda_architectures() -> str:
    given = os.environ.get("ZOGX_CUDA_ARCHITECTURES", "")
    given = usable_cards() if given == "native" else given
    names = given.replace(",", " ").replace(";", " ").replace(".", "").split()
    if not all(re.fullmatch(r"\d{2,3}", name) for name in names):
        sys.exit(
            f"ZOGX_CUDA_ARCHITECTURES is {given!r}; list numbers, as in '80 90', or say native"
        )
    return ";".join(sorted(set(names), key=int))


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        self.folder = ROOT / "build/cmake" / sys.implementation.cache_tag
        problem = self.build_cuda()
        if problem and os.environ.get("ZOGX_CUDA") == "1":
            sys.exit(f"ZOGX_CUDA=1 demands the CUDA kernels, but {problem}")
        if problem:
            print(f"building zogx for the CPU only: {problem}", file=sys.stderr)
            self.configure(nvcc="", problem=problem)
        self.cmake("--build", str(self.folder), "--target", "_C").check_returncode()

        module = Path(self.get_ext_fullpath(ext.name))
        module.parent.mkdir(parents=True, exist_ok=True)
        # The source tree gets them too, since a Python that is started there imports zogx from it.
        for package in (module.parent, ROOT / "zogx"):
            self.place(self.folder / "_C.so", package / module.name)
            self.place(None if problem else self.folder / CUDA_LIBRARY, package / CUDA_LIBRARY)
            for header in ROOT.glob("csrc/*/*.h"):  # episode kernels are compiled at run time
                if header.parent.name in ("core", "episode") or header.name == "vector.h":
                    self.place(header, package / "include" / header.relative_to(ROOT / "csrc"))

    def build_cuda(self) -> str:
        """Returns why there is no CUDA library, or nothing if there is one."""
        choice = os.environ.get("ZOGX_CUDA", "")
        if choice not in ("", "0", "1"):
            sys.exit(f"ZOGX_CUDA is {choice!r}; set it to 0 or 1, or leave it unset")
        if choice == "0":
            return "ZOGX_CUDA=0 was set at build time"
        if os.environ.get("ZOGX_CUDA_ARCHITECTURES") == "native" and not cuda_architectures():
            return "ZOGX_CUDA_ARCHITECTURES=native found no GPU for this torch at build time"
        nvcc = find_nvcc()
        if nvcc is None:
            return "nvcc was not found at build time"
        self.configure(nvcc=nvcc, problem="")
        print(f"compiling the CUDA kernels with {nvcc}; this takes a few minutes", flush=True)
        result = self.cmake("--build", str(self.folder), "--target", "zogx_cuda", capture=True)
        print(result.stdout)
        if result.returncode == 0:
            return ""
        output = [line for line in result.stdout.splitlines() if "-gencode" not in line]
        errors = [line for line in output if re.search("error|fatal", line, re.IGNORECASE)]
        return f"{nvcc} could not compile them: {(errors or output)[0].strip()[:300]}"

    def configure(self, nvcc: str, problem: str) -> None:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            "ZOGX_NVCC": nvcc,
            "ZOGX_CUDA_PROBLEM": problem,
            "ZOGX_CUDA_ARCHITECTURES": cuda_architectures(),
            **find_headers(),
        }
        arguments = ["-S", str(ROOT), "-B", str(self.folder), "-G", "Ninja", "--no-warn-unused-cli"]
        arguments += [f"-D{name}={value}" for name, value in settings.items()]
        # The cache of an earlier build saves time, unless the tree or the tools have moved since.
        if self.cmake(*arguments, capture=True).returncode != 0:
            self.cmake("--fresh", *arguments).check_returncode()

    @staticmethod
    def cmake(*arguments: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [find_tool("cmake"), *arguments],
            stdout=subprocess.PIPE if capture else None,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )

    @staticmethod
    def place(source: Path | None, target: Path) -> None:
        target.unlink(missing_ok=True)  # writing over a loaded library would crash its process
        if source is not None:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target)


setup(ext_modules=[Extension("zogx._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
