"""Tensors as safetensors files."""

from collections.abc import Mapping

from safetensors.torch import save
from torch import Tensor


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    return save({name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})
