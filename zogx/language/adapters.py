"""PEFT puts the adapters of an offloaded layer on the meta device, where they cannot be trained."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import align_module_device
from torch import nn


def _is_away(module: nn.Module) -> bool:
    return any(param.is_meta and param.requires_grad for param in module.parameters())


def bring_to(device: torch.device, model: Any) -> None:
    """Moves offloaded LoRA adapters to the device, and initialises those that have no values."""
    for layer in model.modules():
        for name in getattr(layer, "lora_A", ()):
            parts = layer.lora_A[name], layer.lora_B[name]
            for part in filter(_is_away, parts):
                with align_module_device(part):
                    values = part.state_dict()
                remove_hook_from_module(part)
                part.load_state_dict(values, assign=True)
            is_new = any(map(_is_away, parts))
            if is_new and (how := model.peft_config[name].init_lora_weights) in (True, "gaussian"):
                for part in parts:
                    part.to_empty(device=device)
                layer.reset_lora_parameters(name, how)
    if hasattr(model, "get_base_model") and any(param.is_meta for param in model.parameters()):
        model.hf_device_map = {}  # or PEFT would offload anew when it loads a checkpoint
