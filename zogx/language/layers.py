"""The linear layers that add to a residual stream: how they are found, and how they are moved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zogx._utils import checks, shards, tensors
from zogx.kernels import compute_dtype

# What transformers' models call the last layer of an attention or an MLP.
_NAMES = {"o_proj", "out_proj", "c_proj", "dense", "out_lin", "o", "wo", "Wo", "output_linear"}
_NAMES |= {"down_proj", "dense_4h_to_h", "fc2", "fc_out", "lin2", "w2"}
# BERT's first layer of an MLP is a `dense` too, and an expert sees only some of the positions.
_ELSEWHERE = {"intermediate", "experts"}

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
    width: int  # of its output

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
        rank, rate = len(a), rate / module.scaling[self._adapter]
        left = torch.cat([b.T, rate * move.outputs.to(b)])
        right = torch.cat([a, move.inputs.to(a)])
        for _ in range(2):
            b = torch.linalg.qr(left.T @ (right @ a.T)).Q
            b = F.pad(b, (0, rank - b.shape[1]))  # if the rank exceeds the layer's width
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
    """Lower down, the error at the top is a poor guess, and a layer is far more sensitive."""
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
        if not is_plain or any(tensors.is_wrapper(param) for param in layer.params):
            raise ValueError(
                f"the weight of {layer.name} is offloaded, quantised or computed from others;"
                " freeze it, and train a LoRA adapter beside it"
            )
    return trained
