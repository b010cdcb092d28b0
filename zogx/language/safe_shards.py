"""Loads a folder of torch.distributed.checkpoint, whose own reader runs any pickle in it."""

from __future__ import annotations

import io
import pickle
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

_DATA = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(\w*Metadata|MetadataIndex|StorageMeta"
    r"|TensorProperties|_MEM_FORMAT_ENCODING)|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch:(Size|bool|(b?float|u?int|complex)\d\w*)|torch\.serialization:_get_layout"
    r"|pathlib(\._local)?:PosixPath"
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _DATA.fullmatch(f"{module}:{name}"):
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


def load(places: dict[str, Any], folder: Path) -> None:
    dcp.load(places, storage_reader=_Reader(folder), planner=_Planner())
