"""Splits a batch of episodes into launches, so that memory is bounded and Ctrl-C is seen.

A generation of a small policy is one launch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zogx.control.episodes import Batch
from zogx.control.kernel.graph import UnsupportedError
from zogx.control.kernel.program import Program


class Weights(NamedTuple):
    """The values of the parameters, for some of the members at a time."""

    # Returns each parameter with the members on a new axis 0, or as it is if they all share it.
    of: Callable[[range], Sequence[Tensor]]
    member_bytes: int


class Job(NamedTuple):
    tensors: list[Tensor]  # of the batch, with their rows first
    episodes: int  # the rows of each member
    weights: Weights
    seed: int  # of the draws
    starts: Tensor


def play(
    programs: Sequence[Program], arguments: Sequence[list[Tensor | int]], job: Job, steps: int
) -> Batch:
    """Plays all rows to their end, or for so many steps. Each program but the last takes one."""
    programs, rows, episodes = programs[:steps], len(job.starts), job.episodes
    last, members = programs[-1], -(-rows // episodes)
    batches = [[*job.tensors, job.starts.new_zeros((), dtype=torch.bool).expand(rows)]]
    batches += [program.empty_results(rows) for program in programs]

    height, length = _launch_size(last, job, members, steps)
    for first in range(0, members, height):
        own = range(first, min(first + height, members))
        part = range(own.start * episodes, min(own.stop * episodes, rows))
        if first and job.starts.is_cuda:  # Ctrl-C could not recall the launches that are queued
            torch.cuda.current_stream(job.starts.device).synchronize()
        weights = job.weights.of(own)
        for number, program in enumerate(programs):
            given = [program.strided(x, weights) for x in arguments[number]]
            before, after = batches[number : number + 2]
            stop = steps if program is last else number + 1
            for step in range(number, stop, length):
                if step > number and after[last.after.ended][part.start : part.stop].all():
                    break
                tensors = [*(before if step == number else after), *after]
                some = range(step, min(step + length, stop))
                program.launch(tensors, given, part, episodes, some, (job.seed, job.starts))
    *tensors, failed = batches[-1]
    if any(program.has_checks for program in programs) and failed.any():
        raise UnsupportedError("an index, a divisor or a distribution's argument is out of range")
    return last.after.with_tensors(tensors)


def _launch_size(program: Program, job: Job, members: int, steps: int) -> tuple[int, int]:
    """Returns how many members and how many steps one launch takes."""
    kernel, work = program.kernel, program.work * job.episodes
    fitting = kernel.weight_bytes // max(job.weights.member_bytes, 1)
    height = int(min(kernel.work // (work * steps), fitting))
    least = min(kernel.least_members, 16 * fitting) or 1
    height = max(height // least, 1) * least
    return height, max(int(kernel.work // (work * min(height, members))), 16)
