"""Builds run_jobs.cpp, and holds what it computes to the reference."""

import re
import subprocess

import numpy as np

from tests.helpers import ROOT
from tests.native import jobs

BUILDS = {
    "plain": [],
    "sanitized": [
        "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1",
    ],
    "simde": [f"-DZOGX_AVX512_EMULATION={ROOT}/tests/native/simde.h"],
    "aarch64": [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
}


def program(build):
    folder = ROOT / "build/native" / build
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON", *BUILDS[build]]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *settings], check=True)
    subprocess.run(["cmake", "--build", folder], check=True)
    return folder / "tests/native/run_jobs"


def check_jobs(command):
    """Holds every job to the reference, and returns the back end's report."""
    todo = jobs.all_jobs()
    message = jobs.pack(len(todo)) + b"".join(job.message for job in todo)
    result = subprocess.run(command, input=message, capture_output=True)
    report = result.stderr.decode()
    named = re.sub(r"(?m)^job (\d+)", lambda match: todo[int(match[1])].name, report)
    assert result.returncode == 0, named[-3000:]
    at = 0
    for job in todo:
        for expected in job.after:
            bits = expected.ravel().view(f"u{expected.itemsize}")
            actual = np.frombuffer(result.stdout, bits.dtype, bits.size, at)
            np.testing.assert_array_equal(actual, bits, job.name)
            at += bits.nbytes
    assert at == len(result.stdout)
    return report
