"""Shards a transformers model by FSDP2, and saves and loads it without running any pickle."""

from __future__ import annotations

import io
import pickle
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from zogx._utils import shards
from zogx.population.sharded import reshard

_SHARDS = "shards"


def is_sharded(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(m, FSDPModule) for m in model.modules())


def _blocks(root: Any, classes: list[str] | None) -> list[nn.Module]:
    """Returns the modules to shard on their own.

    Those that share a parameter with the rest, as a tied embedding does, stay with the root.
    """
    names = classes or getattr(root, "_no_split_modules", None) or []
    blocks = [module for module in root.modules() if type(module).__name__ in names]
    if not blocks and not classes:
        stacks = [module for module in root.modules() if isinstance(module, nn.ModuleList)]
        blocks = list(max(stacks, key=lambda s: sum(map(Tensor.numel, s.parameters())), default=[]))
    if classes and not blocks:
        raise ValueError(
            f"{type(root).__name__} has no blocks of the classes {list(classes)}; name others in"
            " fsdp_config['transformer_layer_cls_to_wrap']"
        )

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(param for _, param in module.named_parameters(remove_duplicate=False))

    everywhere = uses(root)
    return [b for b in blocks if all(everywhere[param] == n for param, n in uses(b).items())]


def shard(model: Any, device: torch.device, blocks: list[str] | None = None) -> None:
    """Applies FSDP2, so that each of the `blocks`, named by its class, is gathered on its own."""
    root = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not (units := _blocks(root, blocks)):
        raise ValueError(
            f"{type(root).__name__} has no stack of layers with weights of their own, so each"
            " process would gather all of it; train it without FSDP"
        )
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*reversed(units), root):
        if not isinstance(unit, FSDPModule):
            fully_shard(unit, mesh=mesh)
    if hasattr(root, "generate"):
        dist.fsdp.register_fsdp_forward_method(root, "generate")


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the state dict, with tied tensors once, and without the frozen base of adapters."""
    reshard(model.modules())
    tied = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    tied -= {name for name, _ in model.named_parameters()}
    adapters = set(getattr(model, "peft_config", ()))
    return {
        name: tensor.detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if name not in tied
        and (not adapters or tensor.requires_grad or adapters.intersection(name.split(".")))
    }


def save_pretrained(model: Any, folder: str | Path) -> None:
    """Saves a sharded model whole. All processes call it, and the first one writes.

    The tensors are gathered one at a time, and only that process keeps them, on the host.
    """
    is_adapted = hasattr(model, "peft_config")
    if getattr(getattr(model, "config", None), "distributed_config", None) and not is_adapted:
        model.save_pretrained(folder)  # transformers has sharded it, and gathers on all ranks
        return
    is_writer, gathered = dist.get_rank() == 0, {}
    for name, tensor in _weights(model).items():
        whole = shards.whole(tensor)
        if is_writer:
            gathered[name] = whole.cpu().contiguous()
    if not is_writer:
        return
    if hasattr(model, "save_pretrained"):
        options = {"save_embedding_layers": False} if is_adapted else {}
        model.save_pretrained(folder, state_dict=gathered, **options)
    else:
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(gathered, Path(folder, "model.safetensors"), {"format": "pt"})


def has_shards(folder: str | Path) -> bool:
    return Path(folder, _SHARDS).is_dir()


def save_checkpoint(model: nn.Module, state: dict[str, Any], folder: str | Path) -> None:
    """Saves a sharded model, and its optimizer's `state`, for any number of ranks to load.

    The moments go with the shards, and the rest of the state where transformers keeps it.
    """
    tensors = {"weights": _weights(model), "state": state["state"]}
    dcp.save(tensors, checkpoint_id=Path(folder, _SHARDS))
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save({**state, "state": {}}, Path(folder, "optimizer.pt"))


def load_weights(model: nn.Module, folder: str | Path) -> None:
    load_safely({"weights": _weights(model)}, Path(folder, _SHARDS))


def load_optimizer(optimizer: torch.optim.Optimizer, folder: str | Path) -> None:
    saved = torch.load(Path(folder, "optimizer.pt"), map_location="cpu", weights_only=True)
    places = {"state": optimizer.state_dict()["state"]}
    load_safely(places, Path(folder, _SHARDS))
    optimizer.load_state_dict(saved | places)


_PLAIN_DATA = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(\w*Metadata|MetadataIndex|StorageMeta"
    r"|TensorProperties|_MEM_FORMAT_ENCODING)|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch:(Size|bool|(b?float|u?int|complex)\d\w*)|torch\.serialization:_get_layout"
    r"|pathlib(\._local)?:PosixPath"
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _PLAIN_DATA.fullmatch(f"{module}:{name}"):
            raise pickle.UnpicklingError(
                f"the shards' index names {module}.{name}, which is no data"
            )
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._index = _Unpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        """Passes on a fresh pickle of the value, once that has loaded as plain data."""
        torch.save(torch.load(value, weights_only=True), plain := io.BytesIO())
        super().load_bytes(read_item, io.BytesIO(plain.getvalue()))


def load_safely(places: dict[str, Any], folder: Path) -> None:
    """Does as torch.distributed.checkpoint's `load`, whose reader would run any pickle."""
    dcp.load(places, storage_reader=_Reader(folder), planner=_Planner())
