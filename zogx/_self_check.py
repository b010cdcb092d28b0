"""Holds a device's kernels to the known answers, which pin the stream."""

from __future__ import annotations

import hashlib
import json
import struct
from pathlib import Path
from typing import Any

import torch

from zogx._noise import accumulate, noise, perturb


def known_answers() -> list[dict[str, Any]]:
    return json.loads(Path(__file__).with_name("_known_answers.json").read_text())["answers"]


def _compute(case: dict[str, Any], device: torch.device) -> list[float]:
    where = {key: case[key] for key in ("seed", "distribution")}
    where.update(leaves=[case["leaf"]], offsets=[case["offset"]])
    x = torch.ones(case["count"], dtype=getattr(torch, case["dtype"]), device=device)
    if "scale" in case:
        return perturb(x, scale=case["scale"], sample=case["sample"], **where).tolist()
    if "samples" in case:
        weights = [1 / (k + 3) for k in range(case["samples"])]
        return accumulate(x, weights=weights, first_sample=case["sample"], **where).tolist()
    return noise(x, sample=case["sample"], **where).tolist()


def count_wrong(device: torch.device) -> int:
    wrong = 0
    for case in known_answers():
        values = _compute(case, device)
        digest = hashlib.sha256(struct.pack(f"<{len(values)}d", *values)).hexdigest()
        wrong += digest != case["sha256"] or values[:2] != case["first"]
    return wrong
