"""Find pretrained weights, on disk or on the hub, and identify them by content."""

import pickle
import re
import zipfile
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
from pipeline.utils.digests import digest_file, digest_value
from pipeline.utils.errors import PipelineError, first_line, some
from pipeline.utils.files import LFS_POINTER

DESCRIBING = ("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "*.model")

WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
"""What `DistributedDataParallel` and `torch.compile` put into the names of a checkpoint."""
STORAGES = {
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "BoolStorage": torch.bool,
}


def tensor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*pytorch_model*.bin"))


def weights_at(name: str, path: Path) -> Weights:
    described = [file for pattern in DESCRIBING for file in sorted(path.glob(pattern))]
    files = described + tensor_files(path) if path.is_dir() else [path]
    if pointers := [
        str(file) for file in files if file.stat().st_size < 1000 and file.read_bytes().startswith(LFS_POINTER)
    ]:
        raise PipelineError(f"{pointers[0]} is a Git LFS pointer: run `git lfs pull`.")
    digests = [_digest(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    return Weights(name, str(path.absolute()), digest_value(digests))


@cache
def _digest(path: Path, size: int, changed: int) -> str:
    return digest_file(path)


def find_weights(name: str, advice: str) -> Weights:
    """A local file or folder, or else a model on the Hugging Face hub. Once downloaded, it needs no network."""
    with loading(name, advice):
        path = Path(name).expanduser()
        if not path.exists():
            if path.is_absolute() or name.startswith(".") or path.suffix in (".pth", ".pt", ".safetensors"):
                raise FileNotFoundError("no such file or folder")
            path = download(name)
        if path.is_dir() and not tensor_files(path):
            raise FileNotFoundError(f"{path} holds no .safetensors file")
        return weights_at(name, path)


@contextmanager
def loading(name: str, advice: str = "Download it again, or name another model.") -> Iterator[None]:
    """Name the model in whatever goes wrong. Hubs, file formats and loaders share no base exception."""
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise PipelineError(f"Cannot load the model {name}: {first_line(error).rstrip('.')}.\n{advice}") from error


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors of a checkpoint file or folder whose names start with `prefix`, without it. No code is run."""
    tensors: dict[str, Tensor] = {}
    for file in tensor_files(path) if path.is_dir() else [path]:
        if file.suffix == ".safetensors":
            state: Any = load_file(file)
        else:
            state = read_torchscript(file) if is_torchscript(file) else torch.load(file, "cpu", weights_only=True)
        tensors |= {WRAPPERS.sub("", key): tensor for key, tensor in state.get("state_dict", state).items()}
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
