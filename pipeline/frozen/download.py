"""Fetch a model from the Hugging Face hub, once."""

import os
from contextlib import suppress
from pathlib import Path

from pipeline.digests import digest_value
from pipeline.errors import PipelineError
from pipeline.files import read_json, user_cache, write_json

DESCRIPTIONS = ("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "*.model")
TENSORS = ("*.safetensors", "*pytorch_model*.bin")


def tensor_files(folder: Path) -> list[Path]:
    return next((files for pattern in TENSORS if (files := sorted(folder.glob(pattern)))), [])


def download(repository: str) -> Path:
    """The model's folder. A download that was seen to finish needs no network, and any other is finished first."""
    places = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE")]
    note = user_cache() / "downloads" / f"{digest_value([repository, places])}.json"
    with suppress(OSError, PipelineError):
        if all(map(os.path.exists, files := read_json(note))):
            return Path(files[0]).parent
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    found = (try_to_load_from_cache(repository, name) for name in ("config.json", "open_clip_config.json"))
    begun = next((Path(path).parent for path in found if isinstance(path, str)), None)
    try:
        for tensors in TENSORS:
            # Staying on the revision that was begun keeps a change on the hub from changing the weights.
            patterns, revision = [*DESCRIPTIONS, tensors], begun.name if begun else None
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
            if tensor_files(folder):
                break
    except Exception:  # The hub's errors share no base class.
        if not (begun and tensor_files(begun)):
            raise
        return begun
    if _hub_answers(repository):
        with suppress(OSError, PipelineError):
            write_json(note, [str(path) for path in folder.iterdir()], "download")
    return folder


def _hub_answers(repository: str) -> bool:
    """Without a network the library returns whatever it has, which says nothing of whether that is everything."""
    from huggingface_hub import model_info

    try:
        return bool(model_info(repository))
    except Exception:
        return False
