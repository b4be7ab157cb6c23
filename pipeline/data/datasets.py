"""Datasets by name or path. A named dataset is a module with `read` and the `SETTINGS` that suit it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pipeline.config import Config, Settings, build, merge
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.images import list_images
from pipeline.data.manifest import BadRows, Manifest, check_size
from pipeline.data.named import benchmark
from pipeline.data.readers.layout import LABEL_FILES
from pipeline.data.readers.own import read_own, without_overruled
from pipeline.data.sameness import Thumbnails
from pipeline.data.splitting import with_split
from pipeline.utils.errors import PipelineError
from pipeline.utils.process import in_project

NAMED = {
    "demo": "demo",
    "food101": "food101",
    "vireo172": "vireo172",
    "mit-states": "benchmark",
    "ut-zappos": "benchmark",
    "cgqa": "benchmark",
}
PATHS = (("data", "root"), ("data", "compositions"), ("data", "classes"), ("masks", "folder"), ("depth", "folder"))
MODELS = (("masks", "model"), ("masks", "scorer"), ("depth", "model"))


def with_absolute_paths(settings: Mapping[str, Any]) -> Settings:
    """Settings with every path made absolute, so that they mean the same from another folder."""
    absolute = merge(settings)
    build(absolute)  # Refuse settings of the wrong shape before looking inside them.
    if dataset := absolute.get("dataset"):
        absolute["dataset"] = str(dataset).lower() if str(dataset).lower() in NAMED else _absolute(dataset)
    if backbone := absolute.get("backbone"):
        absolute["backbone"] = "+".join(map(_model, backbone_names(str(backbone))))
    for section, key in PATHS + MODELS:
        if value := absolute.get(section, {}).get(key):
            absolute[section][key] = _absolute(value) if (section, key) in PATHS else _model(value)
    if also := absolute.get("data", {}).get("also"):
        absolute["data"]["also"] = list(map(_absolute, also))
    return absolute


def backbone_names(backbone: str) -> list[str]:
    """The backbones of `A+B`. A path that exists is one backbone, whatever is in its name."""
    if os.path.exists(os.path.expanduser(backbone)):
        return [backbone]
    return list(dict.fromkeys(name.strip() for name in backbone.split("+")))


def label_files(config: Config) -> list[str]:
    """The tables whose edits change a dataset's labels."""
    paths = [config.dataset, config.data.compositions, config.data.classes, *config.data.also]
    for source in (config.dataset, *config.data.also):
        paths += list_images(source, LABEL_FILES) if source and os.path.isabs(source) else []
    return [path for path in paths if path and os.path.isabs(path) and os.path.isfile(path)]


def dataset_defaults(dataset: str | None, root: str | None = None) -> Settings:
    """What a named dataset changes in the defaults."""
    if dataset not in NAMED:
        return {}
    module = import_module(f"pipeline.data.named.{NAMED[dataset]}")
    depth = {"depth.folder": str(_root(dataset, root) / module.DEPTH_MAPS)} if hasattr(module, "DEPTH_MAPS") else {}
    return merge(module.SETTINGS, depth)


def read_dataset(
    config: Config,
    cache: Path,
    strict: bool = True,
    prints: Fingerprints | None = None,
    resolve_corrections: Callable[[Manifest], Manifest] | None = None,
) -> Manifest:
    """The rows of `config.dataset`. Unless `strict` is off, a row that cannot be understood is an error.

    `resolve_corrections` may change or drop corrections, before they overrule anything.
    """
    if not config.dataset:
        raise PipelineError(f"Name a dataset with --dataset: {', '.join(NAMED)}, a label table or a folder.")
    path, prints = Path(config.dataset), Fingerprints(cache) if prints is None else prints
    if config.data.also and (config.dataset in NAMED or benchmark.split_name(path)):
        raise PipelineError("data.also adds to your own tables and folders, not to a benchmark.")
    if config.dataset in NAMED:
        module = import_module(f"pipeline.data.named.{NAMED[config.dataset]}")
        manifest = module.read(config, _root(config.dataset, config.data.root), cache)
    elif not (path.is_dir() or path.is_file()):
        raise PipelineError(f"The dataset {path} is not a file or a folder, nor one of: {', '.join(NAMED)}.")
    elif path.is_dir() and benchmark.split_name(path):
        manifest = benchmark.read_folder(path.name, path)
    else:
        manifest = read_own(path, config.data)
        check_size(*map(len, manifest.vocabulary.pair_words))
        if manifest.corrected and resolve_corrections:
            prints.refresh(manifest.images)
            manifest = resolve_corrections(manifest)
        manifest = _with_same_photos(manifest, prints, cache)
    check_size(*map(len, manifest.vocabulary.pair_words))
    if strict and (bad := [problem for problem in manifest.problems if problem.kind == "bad-row"]):
        raise BadRows(bad)
    if manifest.draw:
        prints.refresh(manifest.images)
        same = manifest.bursts or [prints[path].digest for path in manifest.images]
        return with_split(manifest, manifest.draw, config.data.seed, same)
    return manifest


def _with_same_photos(manifest: Manifest, prints: Fingerprints, cache: Path) -> Manifest:
    """Let corrections overrule their copies, and find bursts. A user who gave a validation split has seen to those."""
    if manifest.rows("val") and not (manifest.corrected or manifest.portions):
        return manifest
    prints.refresh(manifest.images)
    digests = [prints[image].digest for image in manifest.images]
    thumbnails = Thumbnails(dict(zip(digests, manifest.images)), cache)
    if (bursts := thumbnails.bursts(digests)) != digests:
        manifest = replace(manifest, bursts=bursts)
    return without_overruled(manifest, digests, thumbnails)


def _root(dataset: str, root: str | None) -> Path:
    return Path(_absolute(root or f"data/{dataset}"))


def _absolute(path: str | Path) -> str:
    return os.path.abspath(in_project(str(path)))


def _model(name: str | Path) -> str:
    architecture, colon, source = str(name).rpartition(":")
    return architecture + colon + _absolute(source) if os.path.exists(in_project(source)) else str(name)
