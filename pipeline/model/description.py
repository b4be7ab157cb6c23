"""`run.json`: what a run is, and what was fitted beside its weights."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from pipeline.config import Config
from pipeline.data.manifest import Label, Vocabulary
from pipeline.encoders.description import Backbone
from pipeline.methods.registry import OUTSIDE, STAGES
from pipeline.model.upgrade import upgraded_record, without_retired_settings
from pipeline.scoring.calibration import Calibration
from pipeline.scoring.metrics import Metrics
from pipeline.utils.checksums import has_right_checksum, has_seal, with_checksum
from pipeline.utils.errors import Damaged, PipelineError

FORMAT_VERSION = 5
RETRAIN = "Restore it from a copy, or run the `pipeline train` that made the run again."


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class NamesFit(Strict):
    weight: float
    calibration: Calibration


class MenuFit(Strict):
    temperature: float
    """Of the prototypes' scores."""
    familiarity: list[float]
    """The percentiles, 0 to 100, of held-out photos' highest prototype score."""


class ExampleWeights(Strict):
    """What a run of format 1 has in place of prototypes."""

    with_text: list[list[float]]
    alone: list[list[float]]


class Calibrated(Strict):
    """All that is fitted on photos that the weights have not seen."""

    plain: Calibration = Calibration()
    names: NamesFit | None = None
    menu: MenuFit | None = None
    examples: dict[bool, ExampleWeights] = {}
    """Format 1 only: without names, and with them."""
    cross_validated: bool = False


class RunDescription(Strict):
    format_version: int = FORMAT_VERSION
    stage: str
    method_version: int
    source_edits: str = ""
    """Set if the package's own methods had been edited."""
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
        return with_checksum(self.model_dump(mode="json"), indent=None)

    @classmethod
    def load(cls, path: Path) -> "RunDescription":
        content = path.read_bytes()
        with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            version, whole = (saved := json.loads(content))["format_version"], has_right_checksum(saved)
            if version > FORMAT_VERSION and (whole or not ("checksum" in saved or has_seal(content))):
                raise PipelineError(
                    f"The run {path.parent} has format version {version}; this release reads {FORMAT_VERSION}. "
                    "Upgrade pipeline."
                )
            fields = {key: value for key, value in saved.items() if key != "checksum"}
            about = cls.model_validate(without_retired_settings(fields if whole else upgraded_record(saved, content)))
            words = about.vocabulary
            if (about.stage in STAGES or OUTSIDE.fullmatch(about.stage)) and words == Vocabulary.of(
                words.seen, words.labels
            ):
                return about
        raise Damaged(f"{path} is damaged. {RETRAIN}")
