"""Measure a run on the photos that it was trained beside."""

import logging
from collections.abc import Iterable, Mapping
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, model_validator

from pipeline.config import Section
from pipeline.data.manifest import Label
from pipeline.features.cache import Cache
from pipeline.features.source import ShardSource
from pipeline.methods.base import Examples
from pipeline.methods.scorer import Scorer
from pipeline.model.editor import Editor
from pipeline.model.head import Head
from pipeline.model.heads import head_class, make_head
from pipeline.model.last import model_folder_of
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.scoring.calibration import calibration_error
from pipeline.scoring.candidates import EvaluationSet, evaluation_set, feasibility, split_rows, tiers
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.graded import NO_METRICS, Graded
from pipeline.scoring.metrics import auc_or_accuracy, intervals, measure
from pipeline.scoring.score_file import write_scores
from pipeline.scoring.transduction import adapt, check_size
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

SHORTLIST, SHORTLIST_FROM = 100, 2000
Report = dict[str, Any]
"""What `evaluate --json` prints. docs/evaluating.md lists its keys."""


class Protocol(Section):
    world: Literal["closed", "real", "open"] = "closed"
    names: bool = False
    transductive: bool = False
    feasibility: bool = False
    shortlist: int | None = Field(None, ge=0)
    """None: a shortlist only in a large open world. 0: never."""

    @model_validator(mode="after")
    def _consistent(self) -> "Protocol":
        if self.world == "open" and (self.names or self.transductive):
            raise ValueError("--names and --transductive work in the closed and real worlds, not the open one")
        if self.feasibility and self.world != "open":
            raise ValueError("--feasibility filters the open world. Add --world open")
        return self

    @property
    def marks(self) -> Report:
        return {flag: True for flag in ("names", "transductive", "feasibility") if getattr(self, flag)}


class Evaluator:
    """Measures a run on the rows that it was trained beside. Use it while the cache is held for reading."""

    def __init__(
        self,
        run: Run,
        cache: Cache,
        protocol: Protocol | None = None,
        settings: Mapping[str, Any] | None = None,
        menu: Menu | None = None,
    ) -> None:
        self.run, self.cache, self.protocol = run, cache, protocol or Protocol()
        self.manifest, self.model = run.dataset.manifest, Model.load(run, settings, self.protocol.names, True)
        self.menu = Editor(run, self.model, menu).menu
        if not head_class(self.model).ranks_classes and self.protocol != Protocol():
            raise PipelineError(
                "A run of `locate` is measured on its whole menu, tray by tray. Leave out the other options."
            )
        self._results: dict[str, tuple[EvaluationSet, list[TopCandidates]]] = {}
        self._scorer: tuple[list[Label], Scorer] | None = None

    def in_world(self, world: str) -> "Evaluator":
        """The same loaded model, in another world."""
        other = copy(self)
        other.protocol = Protocol.parse(self.protocol.model_dump() | {"world": world}, "Bad option")
        other._results, other._scorer = {}, None
        return other

    def source(self, rows: np.ndarray) -> ShardSource:
        return ShardSource(self.cache, self.run.dataset, rows, self.model.context.hardware)

    def examples(self, rows: Any) -> Examples:
        return Examples(self.source(rows))

    def scorer(self, photos: EvaluationSet) -> Scorer:
        """In the open world validation and test have the same candidates, which are then encoded once."""
        if not self._scorer or self._scorer[0] != photos.labels:
            self._scorer = photos.labels, Scorer(self.model.method, photos.labels)
        return self._scorer[1]

    def log_probabilities(self, photos: EvaluationSet) -> np.ndarray:
        """[N, P] among the candidates of `photos`, calibrated."""
        scores = self.scorer(photos).matrix(self.source(photos.rows))
        logs = self.model.calibration.log_probabilities(scores, photos.seen)
        if not self.protocol.transductive:
            return logs
        spec = self.model.pooled[0]
        return adapt(logs, self.model.whiten({spec: self.source(photos.rows).read(spec)}).cpu().numpy())

    def write_scores(self, path: Path, split: str) -> None:
        """Each photo's score for each of the world's candidates. No shortlist or filter applies."""
        if not self.head.ranks_classes:
            raise PipelineError("A run of `locate` has no scores for pairs. Leave out --scores.")
        photos = evaluation_set(self.manifest, self.protocol.world, split)
        blocks: Iterable[np.ndarray]
        if self.protocol.transductive:
            blocks = [self.log_probabilities(photos)]
        else:
            batches = self.source(photos.rows).stream(self.model.method.reads)
            blocks = (self.scorer(photos)(features).cpu().numpy() for features in batches)
        write_scores(path, blocks, photos, [self.manifest.images[row] for row in photos.rows])

    def top_candidates(self, split: str) -> tuple[EvaluationSet, TopCandidates]:
        """With the feasibility filter, as many tiers of unseen pairs are admitted as is best on validation."""
        photos, options = self.options(split)
        if len(options) == 1:
            return photos, options[0]
        val, tried = self.options("val")
        return photos, options[
            max(reversed(range(len(options))), key=lambda n: auc_or_accuracy(measure(tried[n], val.words)))
        ]

    def validation_bias(self) -> float:
        return self.top_candidates("val")[1].best_bias() if self.manifest.rows("val") else 0.0

    def options(self, split: str) -> tuple[EvaluationSet, list[TopCandidates]]:
        """The top candidates under each setting of the feasibility filter; without the filter there is one."""
        if split not in self._results:
            photos = evaluation_set(self.manifest, self.protocol.world, split)
            if self.protocol.transductive:
                check_size(len(photos.rows), len(photos.labels))
                options = [TopCandidates.of(self.log_probabilities(photos), photos.truth, photos.seen)]
            else:
                how = (self._tiers(photos), self._shortlist(photos))
                options = self.scorer(photos).top_candidates(self.source(photos.rows), photos.truth, photos.seen, *how)
            self._results[split] = photos, options
        return self._results[split]

    def _tiers(self, photos: EvaluationSet) -> list[np.ndarray]:
        if not self.protocol.feasibility:
            return []
        attributes, objects = (vectors.cpu().numpy() for vectors in self.model.method.word_vectors())
        table = feasibility(attributes, objects, photos.words[photos.seen])
        return tiers(table[photos.words[:, 0], photos.words[:, 1]], photos.seen)

    def _shortlist(self, photos: EvaluationSet) -> int | None:
        large = self.protocol.world == "open" and len(photos.labels) > SHORTLIST_FROM and self.model.method.refines
        if self.protocol.shortlist is None and large:
            log.info(
                "DebiasAT refines each photo's best %d seen and unseen pairs; --shortlist 0 refines all", SHORTLIST
            )
            return SHORTLIST
        return self.protocol.shortlist

    @property
    def nouns(self) -> tuple[str, str]:
        """What its user calls one class, and several. A canteen has a model folder, a menu or trays."""
        if model_folder_of(self.run.path) or self.menu.changes or self.model.method.locates:
            return "dish", "dishes"
        return ("class", "classes") if self.model.vocabulary.is_plain else ("pair", "pairs")

    @property
    def fairest_split(self) -> str:
        return "val" if self.manifest.rows("val") and not self.manifest.rows("test") else "test"

    def cross_validated(self, split: str) -> bool:
        """Whether a split has no photos, and the answers from cross-validation stand in for them."""
        return self.run.about.calibrated.cross_validated and not self.manifest.rows(
            split, "real" if split == "test" else split
        )

    @cached_property
    def learned(self) -> set[str]:
        """The digests of the photos that the run, or its menu, has learned from."""
        return {self.run.dataset.digests[row] for row in self.manifest.rows("train")} | self.menu.corrections.keys()

    def warn_if_learned(self, digests: Iterable[str]) -> None:
        if learned := len(self.learned.intersection(digests)):
            log.warning("The run has learned from %d of these photos, so the figures flatter it", learned)

    @cached_property
    def head(self) -> Head:
        """For the run's menu as it stands."""
        return make_head(self.model, self.menu)

    def graded(self, split: str) -> tuple[np.ndarray, Graded] | None:
        """The split's rows, and what `predict` answers for them. None if the run has too few photos to be judged."""
        if not self.cross_validated(split):
            photos = self.examples(split_rows(self.manifest, self.protocol.world, split))
            return photos.source.rows, self.head.grade(photos, None, self.protocol.transductive)
        if self.run.about.format_version == 2:
            log.warning(
                "An earlier release made this run, and its figures may flatter it. Train it again for fair ones"
            )
        training = self.examples(self.manifest.rows("train"))
        return self.head.cross_validated(training, self.run.tensors("held_out"), self.protocol.transductive)

    def metrics(self, split: str, detailed: bool = False, dishes: bool = False) -> Report:
        """The field's metrics among the world's candidates, then `predict`'s accuracy among the whole menu.

        `dishes` adds the details of that accuracy. `detailed` adds those, and the slower intervals.
        """
        if not (found := self.graded(split)):
            return NO_METRICS | {"cross_validated": True}
        (rows, graded), items = found, self.head.items
        if not self.cross_validated(split):
            self.warn_if_learned(self.run.dataset.digests[row] for row in rows)
        result: Report = dict(graded.metrics([item.label for item in items]))
        if self.cross_validated(split):
            result["cross_validated"] = True
        elif self.head.ranks_classes:
            result = self._field_metrics(split, detailed) | {key: result[key] for key in ("top1", "top5")}
        if detailed or dishes:
            result["intervals"] = result.get("intervals", {}) | graded.intervals()
        return (
            result | (graded.details([item.name for item in items]) if detailed or dishes else {}) | self.protocol.marks
        )

    def _field_metrics(self, split: str, detailed: bool) -> Report:
        photos, top_candidates = self.top_candidates(split)
        bias = self.validation_bias() if detailed else None
        result: Report = dict(measure(top_candidates, photos.words, bias=bias))
        if result["auc"] is None and not photos.seen.all():
            log.warning("The %s photos are all of seen or all of unseen pairs, so there is no HM or AUC", split)
        if bias is not None:
            result["intervals"] = intervals([top_candidates], photos.words, [bias])
            if self.protocol.world == "real":
                logs = self.log_probabilities(photos)
                result["ece"] = calibration_error(np.exp(logs.max(1)), logs.argmax(1) == photos.truth)
        return result


def curve_points(top_candidates: TopCandidates) -> list[dict[str, float]]:
    """The curve whose area is the AUC, in percent."""
    points = zip(*top_candidates.accuracies(top_candidates.standard_biases()))
    return [{"unseen": 100 * float(u), "seen": 100 * float(s)} for s, u in points if np.isfinite(s + u)]
