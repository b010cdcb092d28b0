"""The buffers of a job for run_jobs.cpp, and how its message is packed."""

import itertools
import struct

import numpy as np

NULL = (-1, 0)
SEED = 0xFEDCBA9876543210


def pack(*values):
    flat = itertools.chain.from_iterable(v if isinstance(v, tuple) else [v] for v in values)
    return b"".join(
        struct.pack("<d", v) if isinstance(v, float) else struct.pack("<Q", v % 2**64) for v in flat
    )


def stored(values, dtype):
    if dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


class Memory:
    """Each buffer as it is before the job, and as the job should leave it."""

    rule, samples = None, 0

    def __init__(self, name):
        self.name, self.before, self.after = name, [], []
        self.random = np.random.default_rng(len(name))

    def buffer(self, before, after=None, shift=0):
        self.before.append(before)
        self.after.append(before if after is None else after)
        return len(self.before) - 1, shift * before.itemsize

    def finish(self, job):
        memory = b"".join(pack(buffer.nbytes) + buffer.tobytes() for buffer in self.before)
        self.message = pack(len(self.before)) + memory + job
