"""The tensors of a TorchScript archive, such as OpenAI's `ViT-L-14.pt`, read without running any of its code."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

STORAGES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "BoolStorage": torch.bool,
}


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


class _Node(dict[str, Any]):
    """Stands in for every class and function that the archive names. It keeps attributes and does nothing."""

    def __init__(self, *_: object) -> None:
        super().__init__()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)


class _Reader(pickle.Unpickler):
    """Imports nothing, so the archive can only describe modules and tensors."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.top = archive, archive.namelist()[0].split("/")[0]
        super().__init__(archive.open(f"{self.top}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if name == "_rebuild_tensor_v2":
            return lambda storage, offset, size, stride, *_: storage.as_strided(size, stride, offset)
        return STORAGES.get(name) or type("Node", (_Node,), {})

    def persistent_load(self, saved: Any) -> Tensor:
        _, dtype, key, *_ = saved
        return torch.frombuffer(bytearray(self.archive.read(f"{self.top}/data/{key}")), dtype=dtype)


def read_torchscript(path: Path) -> dict[str, Tensor]:
    def walk(node: _Node, prefix: str) -> Iterator[tuple[str, Tensor]]:
        for name, value in node.items():
            if isinstance(value, Tensor):
                yield prefix + name, value
            elif isinstance(value, _Node):
                yield from walk(value, f"{prefix}{name}.")

    with zipfile.ZipFile(path) as archive:
        return dict(walk(_Reader(archive).load(), ""))
