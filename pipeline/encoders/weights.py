"""Find pretrained weights, on disk or on the hub, and identify them by content."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pipeline.encoders.description import Weights
from pipeline.encoders.download import download
from pipeline.encoders.torchscript import is_torchscript, read_torchscript
from pipeline.utils.digests import digest_file, digest_value
from pipeline.utils.errors import PipelineError, first_line, some

DESCRIBING = ("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "*.model")


def tensor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*pytorch_model*.bin"))


def weights_at(name: str, path: Path) -> Weights:
    described = [file for pattern in DESCRIBING for file in sorted(path.glob(pattern))]
    files = described + tensor_files(path) if path.is_dir() else [path]
    digests = [_digest(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return Weights(name, str(path.absolute()), digest_value(digests))


@cache
def _digest(path: Path, size: int, changed: int) -> str:
    return digest_file(path)


def find_weights(name: str, ways_on: str) -> Weights:
    """A local file or folder, or else a model on the Hugging Face hub. Once downloaded, it needs no network."""
    with loading(name, ways_on):
        path = Path(name).expanduser()
        if not path.exists():
            if path.is_absolute() or name.startswith(".") or path.suffix in (".pth", ".pt", ".safetensors"):
                raise FileNotFoundError("no such file or folder")
            path = download(name)
        if path.is_dir() and not tensor_files(path):
            raise FileNotFoundError(f"{path} holds no .safetensors file")
        return weights_at(name, path)


@contextmanager
def loading(name: str, ways_on: str = "Download it again, or name another model.") -> Iterator[None]:
    """Name the model in whatever goes wrong. Hubs, file formats and loaders share no base exception."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise PipelineError(f"Cannot load the model {name}: {first_line(error).rstrip('.')}.\n{ways_on}") from error


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors of a checkpoint file or folder whose names start with `prefix`, without it. No code is run."""
    tensors: dict[str, Tensor] = {}
    for file in tensor_files(path) if path.is_dir() else [path]:
        if file.suffix == ".safetensors":
            state: Any = load_file(file)
        else:
            state = read_torchscript(file) if is_torchscript(file) else torch.load(file, "cpu", weights_only=True)
        tensors |= {key.removeprefix("module."): tensor for key, tensor in state.get("state_dict", state).items()}
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def assign(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give a model its weights, in fp32. Every one of them must be there."""
    wanted = model.state_dict()
    if absent := [key for key in wanted if key not in tensors]:
        raise ValueError(f"its files lack {some(absent, 3)}")
    model.load_state_dict({key: tensors[key].to(like.dtype) for key, like in wanted.items()}, assign=True)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def from_pretrained(
    model_class: Any, weights: Weights, probe: Callable[[Any], Tensor] | None = None, **options: Any
) -> Any:
    """A transformers model in fp32. A tensor that the files lack is an error, where the library would draw one.

    With a `probe` that runs the model, tensors may be lacking if the model never uses them. They are set to NaN,
    which would reach the output if it did.
    """
    with loading(weights.name), quiet_transformers(), torch.no_grad():
        model, report = model_class.from_pretrained(
            weights.path, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
        if absent := sorted(report["missing_keys"]):
            state = model.state_dict()
            for key in absent:
                state[key].fill_(torch.nan if state[key].is_floating_point() else 0)
            if not probe or probe(model).isnan().any():
                raise ValueError(f"its files lack {some(absent, 3)}")
    return model
