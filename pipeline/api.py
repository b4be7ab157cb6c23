"""The public API: the commands as plain functions, and `Recognizer`.

`settings` are nested or dotted, as in `{"fusion.alpha": 0.4}`. Each function imports what it needs when it is
called, so a program that only predicts loads neither the trainer nor dask.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import merge
from pipeline.features.precompute import Precomputed
from pipeline.methods.registry import check_settings
from pipeline.model.recognizer import Recognizer
from pipeline.model.run import Run
from pipeline.scoring.metrics import score
from pipeline.scoring.prediction import Dish, Guess, Item, Prediction
from pipeline.utils.errors import PipelineError
from pipeline.workflows.results import Doubt, Export, Learned, Match, Review

__all__ = [
    "Dish",
    "Doubt",
    "Export",
    "Guess",
    "Item",
    "Learned",
    "Match",
    "PipelineError",
    "Precomputed",
    "Prediction",
    "Recognizer",
    "Review",
    "evaluate",
    "export",
    "learn",
    "precompute",
    "review",
    "rollback",
    "score",
    "search",
    "train",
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

    return train(stage, _settings(settings, dataset=dataset, seed=seed), Path(cache), Path(runs)).path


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
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`seen`, `unseen`, `hm`, `auc`, `attr`, `obj`, `top1` and `top5`, in percent, as the command gives them."""
    from pipeline.workflows.evaluate import evaluate
    from pipeline.workflows.evaluator import Protocol

    options = {"names": names, "transductive": transductive, "feasibility": feasibility, "shortlist": shortlist}
    protocol = Protocol.parse({"world": world, **options}, "Bad option")
    rival = Run.open(against) if against else None
    return evaluate(Run.open(run), protocol, split, on, rival, Path(cache), _settings(settings), detailed)[0]


def search(
    text: str,
    *,
    run: Path | str | None = None,
    top: int = 10,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> list[Match]:
    """The cached photos that match a text best, by a run if the text is one of its pairs."""
    from pipeline.workflows.search import search

    return search(text, Path(cache), Run.open(run) if run else None, _settings(settings), top)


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
