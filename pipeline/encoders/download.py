"""Fetch a model from the Hugging Face hub. Files are asked for by name, since a mirror may have no folder listing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.utils.files import read_json

DESCRIPTIONS = (
    "config.json open_clip_config.json preprocessor_config.json processor_config.json generation_config.json "
    "tokenizer_config.json tokenizer.json special_tokens_map.json spiece.model tokenizer.model"
).split()
TENSORS = (
    ("model.safetensors", "open_clip_model.safetensors"),
    ("pytorch_model.bin", "open_clip_pytorch_model.bin"),
)
"""The second kind is fetched only if there is none of the first."""


def download(name: str, only: str | None = None) -> Path:
    """The folder of `owner/model` or `owner/model@revision` in the library's cache, or `only` one file of it.

    Once a loader has all that it reads, no network is needed.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    cached = (
        try_to_load_from_cache(repository, file, revision=revision or None) for file in [only, *DESCRIPTIONS] if file
    )
    # Staying on the commit that was begun keeps a change on the hub from changing the weights.
    folder = next((Path(path).parent for path in cached if isinstance(path, str)), None)

    def fetch(file: str) -> Path | None:
        nonlocal folder
        with _explained(revision):
            folder = Path(
                hf_hub_download(repository, file, revision=folder.name if folder else revision or None)
            ).parent
            return folder / file
        return None

    if only:
        fetch(only)
    elif not (folder and _is_whole(folder)):
        for file in DESCRIPTIONS:
            fetch(file)
        for whole, other in TENSORS:
            index = None if (found := fetch(whole)) else fetch(f"{whole}.index.json")
            if any([found, *map(fetch, _parts(index) if index else ()), fetch(other)]):
                break
    if not (folder and (folder / (only or "")).exists()):
        raise FileNotFoundError("the hub has no such model. Check its spelling")
    return folder / (only or "")


def _parts(index: Path) -> list[str]:
    return sorted(set(read_json(index)["weight_map"].values()))


def _is_whole(folder: Path) -> bool:
    """Another program may have fetched the weights alone, and a download may have been stopped."""
    have = {path.name for path in folder.iterdir() if path.exists()}
    weights = [{name} for kind in TENSORS for name in kind] + [set(_parts(i)) for i in folder.glob("*.index.json")]
    if not any(files <= have for files in weights):
        return False
    if "open_clip_config.json" in have:
        return True
    if not ("config.json" in have and have & {"preprocessor_config.json", "processor_config.json"}):
        return False
    tokenizer = "tokenizer_config.json" in have and bool(have & {"tokenizer.json", "spiece.model", "tokenizer.model"})
    return tokenizer or read_json(folder / "config.json").get("model_type") != "siglip"


@contextmanager
def _explained(revision: str) -> Iterator[None]:
    """Pass over a file that the model lacks, and put any other refusal in plain words."""
    from huggingface_hub import errors

    try:
        yield
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        reply = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(reply, errors.GatedRepoError):
            why = "it is gated. Accept its terms on its page on the hub, and sign in with `hf auth login`"
        elif isinstance(reply, errors.RepositoryNotFoundError):
            why = "the hub has no such model. Check its spelling, or sign in with `hf auth login` if it is private"
        elif isinstance(reply, errors.RevisionNotFoundError):
            why = f"it has no revision {revision}"
        elif isinstance(reply, errors.HfHubHTTPError):
            if reply.response.status_code == 404:  # A mirror may not say that it is the file that is missing.
                return
            why = f"the hub, or a proxy on the way, refused it with status {reply.response.status_code}"
        else:
            why = "it has not been downloaded, and the hub cannot be reached. Check the network and HF_HUB_OFFLINE"
        raise OSError(why) from error
