"""Safetensors files with a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pipeline.errors import Damaged


def tensor_bytes(tensors: Mapping[str, Tensor], notes: Any = None) -> bytes:
    """The content of a file. `notes` is anything that JSON can hold."""
    host = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return save(host, {"notes": json.dumps(notes), "checksum": _checksum(host, json.dumps(notes))})


def load_tensors(path: Path, advice: str = "") -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if any(metadata["checksum"] == _checksum(tensors, notes) for notes in (metadata["notes"], None)):
            return tensors, json.loads(metadata["notes"])
    except (SafetensorError, ValueError, KeyError, RuntimeError, FileNotFoundError):
        pass
    raise Damaged(f"{path} is damaged or missing. {advice}")


def _checksum(tensors: Mapping[str, Tensor], notes: str | None) -> str:
    """Without `notes`, it covers only the values, as it did in runs of format 1."""
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
        if notes is not None:
            digest.update(f"{name} {tensors[name].dtype} {list(tensors[name].shape)} {notes}".encode())
    return digest.hexdigest()
