"""A run folder: everything needed to judge or use a trained model. docs/training.md has the format."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from pipeline.catalog import Entry
from pipeline.config import Config, Settings, build
from pipeline.data.datasets import anchor
from pipeline.data.manifest import Pair, Vocabulary
from pipeline.errors import PipelineError
from pipeline.evaluation.metrics import Metrics
from pipeline.files import UNFINISHED, locked, read_json, write_bytes, write_files, write_json
from pipeline.frozen.description import Backbone
from pipeline.hardware import Hardware
from pipeline.methods.base import Context, Method
from pipeline.methods.language import Language
from pipeline.methods.names import Named
from pipeline.methods.space import Space
from pipeline.methods.stages import STAGES
from pipeline.outputs import is_ours, json_with
from pipeline.training.tensors import load_tensors, save_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD, WEIGHTS, DATASET, CHECKPOINT = "run.json", "model.safetensors", "dataset.json.gz", "checkpoint.safetensors"
ADDITIONS = "additions.safetensors"
TEXTS = ".texts"


@dataclass(frozen=True)
class Run:
    path: Path
    stage: str
    id: str
    settings: Settings
    backbone: Backbone
    vocabulary: Vocabulary
    names: dict[Pair, str]
    val: Metrics
    history: list[dict[str, Any]]
    best_epoch: int
    seconds: float
    fitted: dict[str, Any]
    """What else was chosen on validation: see training/finish.py."""

    @classmethod
    def open(cls, path: Path | str) -> "Run":
        path = Path(path)
        if not (path / RECORD).is_file():
            state = (
                "is unfinished: run the same `pipeline train` again"
                if (path / CHECKPOINT).exists()
                else f"has no {RECORD}"
            )
            raise PipelineError(f"The run {path} {state}.")
        record = read_json(path / RECORD)
        if (version := record.pop("format_version", None)) != FORMAT_VERSION:
            raise PipelineError(
                f"The run {path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade pipeline."
            )
        words = record["vocabulary"]
        seen, pairs = ([Pair(*pair) for pair in words[kind]] for kind in ("seen", "pairs"))
        record |= {
            "backbone": Backbone.from_dict(record["backbone"]),
            "vocabulary": Vocabulary(words["attributes"], words["objects"], seen, pairs),
            "names": {Pair(*pair): name for pair, name in record["names"]},
        }
        return cls(path, **record)

    def save(self, tensors: Mapping[str, Tensor], entry: Entry) -> None:
        """The record is written last: a folder that has it is whole."""
        save_tensors(self.path / WEIGHTS, tensors)
        self.describe(entry)
        (self.path / CHECKPOINT).unlink(missing_ok=True)

    def describe(self, entry: Entry) -> None:
        entry.save(self.path / DATASET)
        write_bytes(
            self.path / "config.yaml", yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True).encode()
        )
        write_json(self.path / "history.json", self.history)
        record = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        record |= {
            "backbone": asdict(self.backbone),
            "vocabulary": asdict(self.vocabulary),
            "names": list(self.names.items()),
        }
        write_json(self.path / RECORD, {"format_version": FORMAT_VERSION, **record}, indent=None)

    @cached_property
    def entry(self) -> Entry:
        return Entry.load(self.path / DATASET)

    def tensors(self, group: str) -> dict[str, Tensor]:
        """The `method`'s state, or the feature `space`."""
        saved = load_tensors(self.path / WEIGHTS)[0]
        return {name.removeprefix(f"{group}."): value for name, value in saved.items() if name.startswith(f"{group}.")}

    def config(self, *overrides: Mapping[str, Any]) -> Config:
        """The run's settings, less those that described the machine it was trained on."""
        return build({key: value for key, value in self.settings.items() if key != "compute"}, *map(anchor, overrides))

    @cached_property
    def space(self) -> Space:
        space = Space(self.backbone.width)
        space.load_state_dict(self.tensors("space"))
        return space

    def fit(self, names: bool) -> dict[str, Any]:
        if names and "names" not in self.fitted:
            raise PipelineError("--names needs a run trained with a text tower, validation photos and a `name` column.")
        return self.fitted["names" if names else "plain"]

    def method(self, *overrides: Mapping[str, Any]) -> Method:
        config = self.config(*overrides)
        hardware = Hardware.find(config.compute.device, config.precision)
        language = Language(self.backbone, hardware, self._texts(), config.backbone)
        method = STAGES[self.stage].build(Context(config, self.vocabulary, self.backbone, language, hardware))
        method.to(hardware.device).load_state_dict(self.tensors("method"))
        return method.requires_grad_(False)

    def _texts(self) -> Path | None:
        """The store of encoded texts that the run was trained beside, if it still lies there."""
        folder = self.path.absolute().parent.parent / TEXTS
        return folder if os.access(folder, os.W_OK) else None

    def with_names(self, method: Method) -> Method:
        return Named(method, self.names, self.fit(names=True)["weight"])

    def export(self, folder: Path) -> None:
        """Copy the run into a folder that is new, empty, or holds an earlier export."""
        names = ["config.yaml", "history.json", WEIGHTS, DATASET, RECORD]
        if folder.resolve() == self.path.resolve():
            return
        check_destination(folder)
        write_files({folder / name: (self.path / name).read_bytes() for name in names})


def check_destination(folder: Path) -> None:
    is_record = json_with("format_version", "stage", "vocabulary")
    if (
        folder.exists()
        and not is_ours(folder / RECORD, is_record)
        and set(folder.iterdir()) - set(folder.glob(UNFINISHED))
    ):
        raise PipelineError(f"{folder} holds other files. Give --out a new or empty folder.")


def note_last(runs: Path, run: Run) -> None:
    with locked(runs / "last.lock"):
        last = read_json(runs / "last.json") if (runs / "last.json").exists() else {}
        last.pop(run.stage, None)
        write_json(runs / "last.json", last | {run.stage: str(run.path.relative_to(runs))})


def last_runs(runs: Path) -> dict[str, Path]:
    """The last run of each stage, oldest first."""
    last = read_json(runs / "last.json") if (runs / "last.json").exists() else {}
    return {stage: runs / path for stage, path in last.items() if (runs / path / RECORD).exists()}


def last_run(runs: Path, stage: str | None = None) -> Path:
    last = last_runs(runs)
    if not (path := last.get(stage or next(reversed(last), ""))):
        raise PipelineError(
            f"There is no {stage or 'trained'} run in {runs}. Run `pipeline train --stage {stage or 'fusion'}`."
        )
    log.info("Using the run %s", path)
    return path
