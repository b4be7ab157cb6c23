"""`pipeline evaluate`."""

import logging
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.data.manifest import Pair
from pipeline.errors import PipelineError
from pipeline.evaluation import feasibility
from pipeline.evaluation.calibration import Calibration, calibration_error
from pipeline.evaluation.candidates import Trial, make_trial
from pipeline.evaluation.curve import Finalists
from pipeline.evaluation.metrics import intervals, measure
from pipeline.evaluation.transduction import adapt, check_size
from pipeline.methods.base import Method
from pipeline.store.cache import Cache
from pipeline.training.features import Features
from pipeline.training.finish import pooled_vectors
from pipeline.training.loop import merit
from pipeline.training.runs import Run
from pipeline.training.scoring import PHOTOS_AT_ONCE, Scorer, contest

log = logging.getLogger(__name__)

SHORTLIST, SHORTLIST_FROM = 100, 2000


@dataclass(frozen=True)
class Protocol:
    world: str = "closed"
    names: bool = False
    transductive: bool = False
    feasibility: bool = False
    shortlist: int | None = None
    """None: a shortlist only in a large open world. 0: never."""

    def __post_init__(self) -> None:
        if self.world == "open" and (self.names or self.transductive):
            raise PipelineError("--names and --transductive work in the closed and real worlds, not the open one.")
        if self.feasibility and self.world != "open":
            raise PipelineError("--feasibility filters the open world. Add --world open.")


class Judge:
    """A run, judged on the rows that it was trained beside. Use it while the cache is held for reading."""

    def __init__(
        self, run: Run, cache: Cache, protocol: Protocol | None = None, settings: Mapping[str, Any] | None = None
    ) -> None:
        self.run, self.cache, self.protocol = run, cache, protocol or Protocol()
        self._trained = run.method(settings or {})
        self._results: dict[str, tuple[Trial, list[Finalists]]] = {}
        self._scorer: tuple[list[Pair], Scorer] | None = None

    @property
    def method(self) -> Method:
        return self.run.with_names(self._trained) if self.protocol.names else self._trained

    def under(self, protocol: Protocol) -> "Judge":
        """The same loaded model, judged another way."""
        other = copy(self)
        other.protocol, other._results, other._scorer = protocol, {}, None
        return other

    def features(self, rows: np.ndarray) -> Features:
        return Features(self.cache, self.run.entry, self.method.reads, rows, self.method.context.hardware)

    def scorer(self, trial: Trial) -> Scorer:
        """In the open world validation and test have the same candidates, which are then encoded once."""
        if not self._scorer or self._scorer[0] != trial.pairs:
            self._scorer = trial.pairs, Scorer(self.method, trial.pairs)
        return self._scorer[1]

    def log_probabilities(self, trial: Trial) -> np.ndarray:
        """[N, P], calibrated as `predict` would."""
        scores = self.scorer(trial).matrix(self.features(trial.rows).in_order(PHOTOS_AT_ONCE))
        logs = Calibration(**self.run.fit(self.protocol.names)["calibration"]).log_probabilities(scores, trial.seen)
        if self.protocol.transductive:
            return adapt(logs, self.run.space(pooled_vectors(self.cache, self.run.entry, trial.rows)).numpy())
        return logs

    def finalists(self, split: str) -> tuple[Trial, Finalists]:
        """With the feasibility filter, as many tiers of unseen pairs are admitted as is best on validation."""
        trial, options = self._contest(split)
        if len(options) == 1:
            return trial, options[0]
        validation, choices = self._contest("val")
        return trial, options[
            max(reversed(range(len(options))), key=lambda n: merit(measure(choices[n], validation.words)))
        ]

    def validation_bias(self) -> float:
        return self.finalists("val")[1].best_bias()

    def _contest(self, split: str) -> tuple[Trial, list[Finalists]]:
        if split not in self._results:
            protocol = self.protocol
            trial = make_trial(self.run.entry.manifest, protocol.world, split)
            if protocol.transductive:
                check_size(len(trial.rows), len(trial.pairs))
                options = [Finalists.of(self.log_probabilities(trial), trial.truth, trial.seen)]
            else:
                batches = self.features(trial.rows).in_order(PHOTOS_AT_ONCE)
                options = contest(self.scorer(trial), batches, trial, self._tiers(trial), self._shortlist(trial))
            self._results[split] = trial, options
        return self._results[split]

    def _tiers(self, trial: Trial) -> list[np.ndarray]:
        if not self.protocol.feasibility:
            return []
        attributes, objects = (vectors.cpu().numpy() for vectors in self.method.word_vectors())
        table = feasibility.feasibility(attributes, objects, trial.words[trial.seen])
        return feasibility.tiers(table[trial.words[:, 0], trial.words[:, 1]], trial.seen)

    def _shortlist(self, trial: Trial) -> int | None:
        large = self.protocol.world == "open" and len(trial.pairs) > SHORTLIST_FROM and self.method.refines
        if self.protocol.shortlist is None and large:
            log.info(
                "DebiasAT refines each photo's best %d seen and unseen pairs; --shortlist 0 refines all", SHORTLIST
            )
            return SHORTLIST
        return self.protocol.shortlist

    def metrics(self, split: str, detailed: bool = False) -> dict[str, Any]:
        """`detailed` adds bootstrap intervals, the HM at the validation bias, and `predict`'s calibration error."""
        trial, finalists = self.finalists(split)
        bias = self.validation_bias() if detailed else None
        result: dict[str, Any] = dict(measure(finalists, trial.words, bias=bias))
        if result["auc"] is None:
            log.warning("The %s photos are all of seen or all of unseen pairs, so there is no HM or AUC", split)
        if bias is not None:
            result["intervals"] = intervals([finalists], trial.words, [bias])
            if self.protocol.world == "real":
                logs = self.log_probabilities(trial)
                result["ece"] = calibration_error(np.exp(logs.max(1)), logs.argmax(1) == trial.truth)
        return result | {
            flag: True for flag in ("names", "transductive", "feasibility") if getattr(self.protocol, flag)
        }


def curve_points(finalists: Finalists) -> list[dict[str, float]]:
    """The curve whose area is the AUC, in percent."""
    points = zip(*finalists.accuracies(finalists.standard_biases()))
    return [{"unseen": 100 * float(u), "seen": 100 * float(s)} for s, u in points if np.isfinite(s + u)]
