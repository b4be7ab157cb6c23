"""Save and load safetensors files, atomically and with a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pipeline.errors import PipelineError
from pipeline.files import write_bytes


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """`notes` is anything that JSON can hold."""
    host = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(host, {"notes": json.dumps(notes), "checksum": _checksum(host)}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if metadata.get("checksum") == _checksum(tensors):
            return tensors, json.loads(metadata["notes"])
    except (SafetensorError, ValueError):
        pass
    raise PipelineError(f"{path} is damaged. Restore it from a copy, or train again with --force.")


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
