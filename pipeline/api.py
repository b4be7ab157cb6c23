"""The public API: the commands as plain functions, and `Recognizer`.

`settings` are nested or dotted, as in `{"fusion.alpha": 0.4}`. Each function imports what it needs when it is
called, so a program that only predicts loads neither the trainer nor dask.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import Schedule, Section, merge
from pipeline.data.manifest import Label
from pipeline.features.items import FeatureDataset
from pipeline.features.precompute import Precomputed
from pipeline.features.source import Features
from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.loop import descend
from pipeline.methods.parts import cosine, zeroed
from pipeline.methods.registry import check_settings, resolve_stage
from pipeline.model.recognizer import Recognizer
from pipeline.model.run import Run
from pipeline.scoring.metrics import score
from pipeline.scoring.prediction import Dish, Guess, Item, Prediction
from pipeline.utils.errors import PipelineError
from pipeline.workflows.results import Doubt, Export, Learned, Match, Review

__all__ = [
    "Context",
    "Dish",
    "Doubt",
    "Export",
    "FeatureDataset",
    "Features",
    "Fit",
    "Guess",
    "Item",
    "Label",
    "Learned",
    "Match",
    "Method",
    "PipelineError",
    "Precomputed",
    "Prediction",
    "Recognizer",
    "Review",
    "Schedule",
    "Section",
    "TrainingData",
    "cosine",
    "descend",
    "evaluate",
    "export",
    "features",
    "learn",
    "precompute",
    "review",
    "rollback",
    "score",
    "search",
    "train",
    "zeroed",
]


def _settings(settings: Mapping[str, Any] | None, **given: Any) -> dict[str, Any]:
    check_settings(merged := merge({key: value for key, value in given.items() if value is not None}, settings or {}))
    return merged


def precompute(
    dataset: Path | str | None = None,
    *,
    backbone: Path | str | None = None,
    views: Sequence[str] | None = None,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> Precomputed:
    """Compute what the cache lacks for a dataset: a name, a label table or a folder."""
    from pipeline.features.precompute import precompute

    return precompute(_settings(settings, dataset=dataset, backbone=backbone, views=views), Path(cache))


def features(
    dataset: Path | str | None = None,
    *,
    split: str,
    view: str = "original",
    backbone: Path | str | None = None,
    cache: Path | str = "cache",
) -> FeatureDataset:
    """One split of a cached dataset, as a torch `Dataset`."""
    from pipeline.features.cache import Cache
    from pipeline.features.catalog import find_dataset

    with (store := Cache(cache)).reading():
        found, _ = find_dataset(store, _settings({"views": ["original", view]}, dataset=dataset, backbone=backbone))
        if len(found.by_backbone) > 1:
            raise PipelineError(f"Name one of these as the backbone: {found.backbone_setting}.")
        return FeatureDataset(store, found.main, split, view)


def train(
    stage: str,
    *,
    dataset: Path | str | None = None,
    seed: int | None = None,
    cache: Path | str = "cache",
    runs: Path | str = "runs",
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Train a stage, and any earlier ones that are missing. Returns the run's folder."""
    from pipeline.workflows.train import train

    return train(resolve_stage(stage), _settings(settings, dataset=dataset, seed=seed), Path(cache), Path(runs)).path


def learn(
    photos: Path | str | Sequence[Path | str],
    out: Path | str,
    *,
    backbone: Path | str | None = None,
    stage: str | None = None,
    force: bool = False,
    cache: Path | str = "cache",
    runs: Path | str = "runs",
    settings: Mapping[str, Any] | None = None,
) -> Learned:
    """From folders or tables to an export in `out`. A model that the gate refuses is put there only with `force`."""
    from pipeline.workflows.learn.command import learn

    stage = stage and resolve_stage(stage)
    sources = [photos] if isinstance(photos, Path | str) else photos
    return learn(
        list(map(Path, sources)),
        Path(out),
        _settings(settings, backbone=backbone),
        Path(cache),
        Path(runs),
        force,
        stage,
    )


def rollback(out: Path | str, *, runs: Path | str = "runs") -> None:
    """Put back the model that `learn` last replaced in `out`."""
    from pipeline.workflows.learn.command import rollback

    rollback(Path(out), Path(runs))


def evaluate(
    run: Path | str,
    *,
    world: str = "closed",
    split: str = "test",
    on: Path | str | None = None,
    against: Path | str | None = None,
    names: bool = False,
    transductive: bool = False,
    feasibility: bool = False,
    shortlist: int | None = None,
    detailed: bool = False,
    scores: Path | str | None = None,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`seen`, `unseen`, `hm`, `auc`, `attr`, `obj`, `top1` and `top5`, in percent, as the command gives them."""
    from pipeline.workflows.evaluate import evaluate
    from pipeline.workflows.evaluator import Protocol

    options = {"names": names, "transductive": transductive, "feasibility": feasibility, "shortlist": shortlist}
    protocol = Protocol.parse({"world": world, **options}, "Bad option")
    rival = Run.open(against) if against else None
    opened, file = Run.open(run), Path(scores) if scores else None
    return evaluate(opened, protocol, split, on, rival, Path(cache), _settings(settings), detailed, scores=file)[0]


def search(
    text: str,
    *,
    run: Path | str | None = None,
    top: int = 10,
    split: str | None = None,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> list[Match]:
    """The cached photos that match a text best, by a run if the text is one of its pairs."""
    from pipeline.workflows.search import search

    return search(text, Path(cache), Run.open(run) if run else None, _settings(settings), top, split)


def review(
    dataset: Path | str | None = None, *, cache: Path | str = "cache", settings: Mapping[str, Any] | None = None
) -> Review:
    """The near-duplicate photos and doubtful labels of a cached dataset."""
    from pipeline.workflows.review import review

    return review(Path(cache), _settings(settings, dataset=dataset))


def export(
    run: Path | str,
    out: Path | str,
    *,
    int8: bool = False,
    photos: Iterable[Path | str] | None = None,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> Export:
    """Write `model.onnx` and `model.json`, after checking them against the run on `photos` or on its dataset's."""
    from pipeline.workflows.export import export

    return export(Run.open(run), Path(out), int8, photos, Path(cache), _settings(settings))
