"""The public API: the commands as plain functions, and `Recognizer`.

`settings` are nested or dotted, as in `{"fusion.alpha": 0.4}`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import merge
from pipeline.errors import PipelineError
from pipeline.evaluation.metrics import score
from pipeline.inference import search as searching
from pipeline.inference.recognizer import Guess, Prediction, Recognizer
from pipeline.inference.search import Match
from pipeline.precompute import run as precomputing
from pipeline.precompute.run import Precomputed
from pipeline.store.cache import Cache
from pipeline.training import train as training
from pipeline.training.evaluate import Judge, Protocol
from pipeline.training.runs import Run

__all__ = [
    "Guess",
    "Match",
    "PipelineError",
    "Precomputed",
    "Prediction",
    "Recognizer",
    "evaluate",
    "precompute",
    "score",
    "search",
    "train",
]


def _settings(settings: Mapping[str, Any] | None, **given: Any) -> dict[str, Any]:
    return merge({key: value for key, value in given.items() if value is not None}, settings or {})


def precompute(
    dataset: Path | str | None = None,
    *,
    backbone: Path | str | None = None,
    views: Sequence[str] | None = None,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> Precomputed:
    """Compute what the cache lacks for a dataset: a name, a label table or a folder."""
    return precomputing.precompute(_settings(settings, dataset=dataset, backbone=backbone, views=views), Path(cache))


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
    return training.train(stage, _settings(settings, dataset=dataset, seed=seed), Path(cache), Path(runs)).path


def evaluate(
    run: Path | str,
    *,
    world: str = "closed",
    split: str = "test",
    names: bool = False,
    transductive: bool = False,
    feasibility: bool = False,
    shortlist: int | None = None,
    detailed: bool = False,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """`seen`, `unseen`, `hm`, `auc`, `attr` and `obj`, in percent. The options are those of `pipeline evaluate`."""
    protocol, store = Protocol(world, names, transductive, feasibility, shortlist), Cache(cache)
    with store.reading():
        return Judge(Run.open(run), store, protocol, settings or {}).metrics(split, detailed)


def search(
    text: str,
    *,
    run: Path | str | None = None,
    top: int = 10,
    cache: Path | str = "cache",
    settings: Mapping[str, Any] | None = None,
) -> list[Match]:
    """The cached photos that match a text best, by a run if the text is one of its pairs."""
    return searching.search(text, Path(cache), Run.open(run) if run else None, settings or {}, top)
