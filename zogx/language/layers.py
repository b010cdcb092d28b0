"""Finds the linear layers that add to a residual stream, moves them, and chooses how far."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zogx._utils import checks, shards
from zogx.kernels import compute_dtype

# What transformers' models call the last layer of an attention or an MLP.
_NAMES = {"o_proj", "out_proj", "c_proj", "dense", "out_lin", "o", "wo", "Wo", "output_linear"}
_NAMES |= {"down_proj", "dense_4h_to_h", "fc2", "fc_out", "lin2", "w2"}
# BERT's first layer of an MLP is a `dense` too, and an expert sees only some of the positions.
_ELSEWHERE = {"intermediate", "experts"}

# For the rates. Distances are shares of the size of a layer's output.
UNMEASURED = {"slope": None, "curvature": None, "probe": 0.05}
_LONGEST_NEWTON_STEP = 4.0
_USUAL_RATE = 0.02
# A fraction of the Newton step: far above bf16's rounding, and still nearly quadratic.
_PROBE = 0.25
_ATTEMPTS = 3
# Fractions of the Newton step; the first is for a single position.
_SHARE, _LARGEST_SHARE = 0.6, 0.25

# Adds to a parameter of a half type, given (parameter, change, rate).
Adder = Callable[[Tensor, Tensor, float], None]


class Move(NamedTuple):
    """A change of a layer's matrix by `outputs.T @ inputs`, with a row of each for a position."""

    outputs: Tensor
    inputs: Tensor

    def effect_on(self, x: Tensor) -> Tensor:
        """Returns what the move adds to the layer's output for this input."""
        return F.linear(x.to(self.inputs.dtype), self.inputs) @ self.outputs


class Layer:
    """A module whose output is linear in its trained parameters' product."""

    params: list[Tensor]
    width: int  # the size of the layer's output

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def apply(self, move: Move, rate: float, add: Adder) -> None:
        """Adds `rate` times the move to the layer's matrix."""
        raise NotImplementedError


class _Dense(Layer):
    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        self.params = [module.weight]
        self.width = module.out_features if isinstance(module, nn.Linear) else module.nf

    def apply(self, move: Move, rate: float, add: Adder) -> None:
        (weight,) = self.params
        left, right = move if isinstance(self.module, nn.Linear) else move[::-1]
        if weight.dtype == compute_dtype(weight):
            weight.addmm_(left.T.to(weight), right.to(weight), alpha=rate)
        else:
            add(weight, left.T @ right, rate)


class _Adapted(Layer):
    """A layer with one of PEFT's LoRA adapters, which adds `scaling * B @ A` to a frozen matrix."""

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        active = [adapter for adapter in module.active_adapters if adapter in module.lora_A]
        is_off = module.merged or module.disable_adapters
        if len(active) != 1 or is_off or module.lora_variant:
            raise ValueError(
                f"{name} needs one active adapter of plain LoRA, neither merged nor DoRA, but has"
                f" {active}"
            )
        (self._adapter,) = active
        self.params = [module.lora_A[active[0]].weight, module.lora_B[active[0]].weight]
        self.width = len(self.params[1])

    def apply(self, move: Move, rate: float, add: Adder) -> None:
        """Sets B @ A to the matrix of its rank that is nearest to the moved one.

        Subspace iteration finds that from the present A, and never builds the matrix.
        """
        a, b = (param.to(compute_dtype(param)) for param in self.params)
        module: Any = self.module
        rate = rate / module.scaling[self._adapter]
        left = torch.cat([b.T, rate * move.outputs.to(b)])
        right = torch.cat([a, move.inputs.to(a)])
        for _ in range(2):
            b = torch.linalg.qr(left.T @ (right @ a.T)).Q
            b = F.pad(b, (0, len(a) - b.shape[1]))  # if the rank exceeds the layer's width
            a = (left @ b).T @ right
        for param, value in zip(self.params, (a, b)):
            if param.dtype == value.dtype:
                param.copy_(value)
            else:
                add(param, value - param, 1.0)


def _layer(module: Any, name: str) -> Layer:
    if isinstance(getattr(module, "lora_A", None), nn.ModuleDict):
        return _Adapted(module, name)
    if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # GPT-2's, transposed
        return _Dense(module, name)
    raise ValueError(
        f"{name} is a {type(module).__name__}, and no linear layer with or without LoRA"
    )


def is_trained(layer: Layer) -> bool:
    return all(param.requires_grad for param in layer.params)


def blocks_of(model: Any) -> nn.ModuleList:
    """Returns the model's largest list of blocks, in its decoder if it has one."""
    for root in (model.get_decoder() if hasattr(model, "get_decoder") else model, model):
        lists = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        if lists := [blocks for blocks in lists if len(blocks)]:
            return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))
    raise ValueError(f"this {type(model).__name__} has no list of blocks; give layers= and head=")


def _in_upper_half(blocks: nn.ModuleList) -> list[nn.Module]:
    """Returns the layers that add to the stream in the upper half of the blocks.

    Lower down, the error at the top is a poor guess, and a layer is far more sensitive.
    """
    return [
        module
        for block in blocks[len(blocks) // 2 :]
        for name, module in block.named_modules()
        if name.rpartition(".")[2] in _NAMES and _ELSEWHERE.isdisjoint(name.split("."))
    ]


def trained_layers(model: nn.Module, given: Sequence[nn.Module] | None) -> list[Layer]:
    """Checks the given layers, or finds them. Those that are frozen are left out."""
    names = {module: name for name, module in model.named_modules()}
    if shards.any_in(list(model.parameters())) or any("FSDP" in type(m).__name__ for m in names):
        raise ValueError("the model is sharded, and a guided step needs whole layers")
    modules = _in_upper_half(blocks_of(model)) if given is None else list(given)
    for module in modules:
        if not isinstance(module, nn.Module) or module not in names:
            raise ValueError(f"layers has {checks.describe(module)}; give modules of the model")
    layers = [_layer(module, names[module]) for module in names if module in modules]
    if not layers:
        raise ValueError(
            f"no layer of this {type(model).__name__} is known to add to its residual stream; give"
            " layers= and head="
        )
    if not (trained := list(filter(is_trained, layers))):
        raise ValueError(
            f"the layers that add to the residual stream, such as {layers[-1].name}, are all frozen"
            " or quantised; train them, or give them LoRA adapters with target_modules='all-linear'"
        )
    params = [param for layer in trained for param in layer.params]
    if len(set(params)) < len(params):
        raise ValueError("the layers that add to the residual stream share their weights")
    for layer in trained:
        is_plain = all(isinstance(p, nn.Parameter) and not p.is_meta for p in layer.params)
        if not is_plain or any(shards.is_wrapper(param) for param in layer.params):
            raise ValueError(
                f"the weight of {layer.name} is offloaded, quantised or computed from others;"
                " freeze it, and train a LoRA adapter beside it"
            )
    return trained


def _newton_step(slope: float, curvature: float) -> float:
    """Returns the distance to the least loss on the parabola, or 0 if the direction is uphill."""
    return slope / max(curvature, slope / _LONGEST_NEWTON_STEP) if slope > 0 else 0.0


def measure_direction(
    group: Mapping[str, Any], loss: float, both_sides: Callable[[float], list[float]]
) -> dict[str, float]:
    """Returns a group's new slope, curvature and probe, by antithetic differences of the loss.

    `both_sides(probe)` gives the losses at that distance along the direction, and against it. If
    the probe is far too long or too short, it tries another. Half of the old slope and curvature is
    carried over.
    """
    probe, slope, curvature = group["probe"], 0.0, 0.0
    for _ in range(_ATTEMPTS):
        along, against = both_sides(probe)
        if math.isfinite(along + against):
            slope = (against - along) / (2 * probe)
            curvature = (along + against - 2 * loss) / probe**2
        wanted = _PROBE * _newton_step(slope, curvature) * math.isfinite(along + against)
        if along == against == loss:  # rounding hides so short a move
            wanted = 4 * probe
        is_near = probe / 4 < wanted < 4 * probe
        probe = min(max(wanted, probe / 4), 4 * probe)
        if is_near:
            break
    return {
        "slope": slope + (group["slope"] or 0) / 2,
        "curvature": curvature + (group["curvature"] or 0) / 2,
        "probe": probe if slope > 0 else group["probe"],
    }


def rate_of(group: Mapping[str, Any], positions: int) -> float:
    """Returns how far a group moves in a step whose direction comes from `positions` positions.

    The Newton step fits those very positions. The more there are, the less of that fit holds for
    others, so its share falls with their square root. One batch is a rough guide, so the rate is
    the geometric mean of that and the usual one. The rule is empirical. It was chosen on held-out
    training rows of TREC, SST-2 and Alpaca, with distilgpt2 and SmolLM2-135M.
    """
    newton = _newton_step(group["slope"], group["curvature"])
    if not group["chooses_rate"]:
        return group["lr"] if newton else 0.0
    measured = _SHARE * newton / math.sqrt(max(positions, 16))
    return group["lr"] * min(math.sqrt(measured * _USUAL_RATE), _LARGEST_SHARE * newton)
