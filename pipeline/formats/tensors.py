"""The tensors of runs of formats 1 and 2."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.errors import Damaged


def load_format_1(path: Path, advice: str) -> tuple[dict[str, Tensor], Any]:
    """Its files hold a checksum of their values, and notes."""
    try:
        with safe_open(path, "pt") as file:
            metadata, digest = file.metadata() or {}, xxhash.xxh3_64()
            tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
        for tensor in tensors.values():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        if metadata["checksum"] == digest.hexdigest():
            return tensors, json.loads(metadata["notes"])
    except (SafetensorError, ValueError, KeyError, RuntimeError, FileNotFoundError):
        pass
    raise Damaged(f"{path} is damaged or missing. {advice}")


def read_additions(run: Path, weights: str) -> dict[Label, np.ndarray]:
    """Each dish that the first release added, with its examples' pooled vectors. `weights` is the backbone's digest."""
    if not (path := run / "additions.safetensors").exists():
        return {}
    advice = "Restore it from a copy, or delete it and add its dishes again."
    tensors, notes = load_format_1(path, advice)
    try:
        if notes["weights"] == weights:
            return {Label(*pair): tensors[str(index)].numpy() for index, pair in enumerate(notes["pairs"])}
    except (KeyError, TypeError):
        pass
    raise Damaged(f"{path} is damaged, or was made with another backbone. {advice}")
