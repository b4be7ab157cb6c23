"""Find pretrained weights, on disk or on the hub, and identify them by content."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from pipeline.errors import PipelineError, first_line, some
from pipeline.files import digest_file, digest_value
from pipeline.frozen.description import Weights

DESCRIPTIONS = ("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "*.model")
TENSORS = ("*.safetensors", "*pytorch_model*.bin")


def weights_at(name: str, path: Path) -> Weights:
    described = [file for pattern in DESCRIPTIONS for file in sorted(path.glob(pattern))]
    files = described + tensor_files(path) if path.is_dir() else [path]
    digests = [_digest(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return Weights(name, str(path.absolute()), digest_value(digests))


@cache
def _digest(path: Path, size: int, changed: int) -> str:
    return digest_file(path)


def tensor_files(folder: Path) -> list[Path]:
    return next((files for pattern in TENSORS if (files := sorted(folder.glob(pattern)))), [])


def find_weights(name: str, ways_on: str) -> Weights:
    """A local file or folder, or else a model on the Hugging Face hub. Once downloaded, it needs no network."""
    with loading(name, ways_on):
        path = Path(name).expanduser()
        if not path.exists():
            if path.is_absolute() or name.startswith(".") or path.suffix in (".pth", ".pt", ".safetensors"):
                raise FileNotFoundError("no such file or folder")
            path = _download(name)
        if path.is_dir() and not tensor_files(path):
            raise FileNotFoundError(f"{path} holds no .safetensors file")
        return weights_at(name, path)


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    for offline in (True, False):
        for tensors in TENSORS:
            with suppress(OSError if offline else ()):  # type: ignore[arg-type]
                patterns = [*DESCRIPTIONS, tensors]
                folder = Path(snapshot_download(repository, allow_patterns=patterns, local_files_only=offline))
                if tensor_files(folder) and any(folder.glob("*config.json")):
                    return folder
    raise FileNotFoundError("the repository holds no weights with a config")


@contextmanager
def loading(name: str, ways_on: str = "Download it again, or name another model.") -> Iterator[None]:
    """Name the model in whatever goes wrong. Hubs, file formats and loaders share no base exception."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise PipelineError(f"Cannot load the model {name}: {first_line(error).rstrip('.')}.\n{ways_on}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The tensors of a checkpoint file or folder. No code in it is run."""
    tensors: dict[str, Tensor] = {}
    for file in tensor_files(path) if path.is_dir() else [path]:
        state = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
        tensors |= state.get("state_dict", state)
    return {key.removeprefix("module."): tensor for key, tensor in tensors.items()}


def from_pretrained(model_class: Any, weights: Weights, **options: Any) -> Any:
    """A transformers model in fp32. A tensor that the files lack is an error, where the library would draw one."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with loading(weights.name):
        model, report = model_class.from_pretrained(
            weights.path, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
        if report["missing_keys"]:
            raise ValueError(f"its files lack {some(sorted(report['missing_keys']), 3)}")
    return model
