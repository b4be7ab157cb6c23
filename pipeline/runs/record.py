"""`run.json`: what a run is, and what was fitted beside its weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from pipeline.config import Config
from pipeline.data.manifest import Label, Vocabulary
from pipeline.errors import Damaged, PipelineError
from pipeline.evaluation.calibration import Calibration
from pipeline.evaluation.metrics import Metrics
from pipeline.files import digest_bytes, json_bytes
from pipeline.frozen.description import Backbone
from pipeline.methods.registry import STAGES

FORMAT_VERSION = 2
RETRAIN = "Restore it from a copy, or run the `pipeline train` that made the run again."


class Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class NamesFit(Stored):
    weight: float
    calibration: Calibration


class MenuFit(Stored):
    temperature: float
    """Of the prototypes' scores."""
    familiarity: list[float]
    """The percentiles, 0 to 100, of held-out photos' highest prototype score."""


class ExampleWeights(Stored):
    """What a run of format 1 has in place of prototypes."""

    with_text: list[list[float]]
    alone: list[list[float]]


class Calibrated(Stored):
    """All that is fitted on photos that the weights have not seen."""

    plain: Calibration = Calibration()
    names: NamesFit | None = None
    menu: MenuFit | None = None
    examples: dict[bool, ExampleWeights] = {}
    """Format 1 only: without names, and with them."""
    cross_validated: bool = False


class Record(Stored):
    format_version: int = FORMAT_VERSION
    stage: str
    method_version: int
    id: str
    settings: Config
    backbones: list[Backbone]
    vocabulary: Vocabulary
    names: list[tuple[Label, str]]
    spellings: list[str]
    """Of each of `vocabulary.labels`."""
    val: Metrics
    history: list[dict[str, int | float | None]]
    best_epoch: int
    chosen: dict[str, float]
    seconds: float
    calibrated: Calibrated
    weights: str = ""
    """The digest of `model.safetensors`. Format 1 has none."""

    def as_bytes(self) -> bytes:
        """JSON that begins with the digest of all its other bytes."""
        rest = json_bytes(self.model_dump(mode="json"), indent=None)[1:]
        return _opening(rest) + rest

    @classmethod
    def load(cls, path: Path) -> "Record":
        content = path.read_bytes()
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            saved, start = json.loads(content), len(_opening(b""))
            intact = saved.pop("checksum", None) is None or content[:start] == _opening(content[start:])
            if intact and (version := saved["format_version"]) > FORMAT_VERSION:
                raise PipelineError(
                    f"The run {path.parent} has format version {version}; this release reads {FORMAT_VERSION}. "
                    "Upgrade pipeline."
                )
            if intact and (version == 1 or content[:start] == _opening(content[start:])):
                record = cls.model_validate(_from_format_1(saved) if version == 1 else saved)
                if record.stage in STAGES and record.vocabulary == Vocabulary.of(
                    record.vocabulary.seen, record.vocabulary.labels
                ):
                    return record
        raise Damaged(f"{path} is damaged. {RETRAIN}")


def _opening(rest: bytes) -> bytes:
    return f'{{"checksum": "{digest_bytes(rest)}", '.encode()


def _from_format_1(saved: Any) -> Any:
    words, fitted = saved.pop("vocabulary"), saved.pop("fitted")
    words["labels"], names = words.pop("pairs"), {Label(*label): name for label, name in saved["names"]}
    named = fitted.get("names")
    saved["settings"]["prompts"]["form"] = "tokens"
    saved["backbones"] = [saved.pop("backbone")]
    return saved | {
        "method_version": 1,
        "vocabulary": words,
        "spellings": [names.get(label, str(label)) for label in (Label(*pair) for pair in words["labels"])],
        "chosen": {},
        "calibrated": {
            "plain": fitted["plain"]["calibration"],
            "names": named and {"weight": named["weight"], "calibration": named["calibration"]},
            "examples": {kind == "names": fit["examples"] for kind, fit in fitted.items()},
        },
    }
