"""A run folder: everything needed to evaluate or use a trained model. docs/methods.md has the format."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import yaml
from safetensors.torch import load
from torch import Tensor

from pipeline.config import Config, Settings, build
from pipeline.features.cache import Cache
from pipeline.features.dataset import CachedDataset, CachedFeatures, fixed_settings
from pipeline.features.source import FeatureSpec
from pipeline.methods.base import Method
from pipeline.methods.loop import CHECKPOINTS
from pipeline.methods.parts import tensor_bytes
from pipeline.methods.registry import method_class, source_edits
from pipeline.model.description import FORMAT_VERSION, RETRAIN, RunDescription
from pipeline.model.item import corrected_rows
from pipeline.model.last import Models, model_folder_of, published, run_in
from pipeline.model.record import RECORD
from pipeline.model.upgrade import load_format_1, upgraded_tensors, with_held_out_scores
from pipeline.utils.checksums import is_ours
from pipeline.utils.digests import digest_bytes, digest_file, digest_value
from pipeline.utils.errors import Damaged, PipelineError
from pipeline.utils.files import UNFINISHED, json_bytes, write_files

RUN_FILE, WEIGHTS, LOCK = "run.json", "model.safetensors", "train.lock"
JOURNAL, JOURNAL_PHOTOS, ADDITIONS = "menu.jsonl", "menu-photos", "additions.safetensors"
"""Where earlier releases kept a run's menu."""


@dataclass(frozen=True)
class Run:
    path: Path
    about: RunDescription

    @classmethod
    def open(cls, path: Path | str) -> "Run":
        """A model folder stands for its live run. Its runs have the thresholds that they were published with."""
        path = run_in(Path(path))
        if not (path / RUN_FILE).is_file():
            unfinished = any(path.glob(CHECKPOINTS))
            state = "is unfinished: run the same `pipeline train` again" if unfinished else f"has no {RUN_FILE}"
            raise PipelineError(f"The run {path} {state}.")
        run, model = cls(path, RunDescription.load(path / RUN_FILE)), model_folder_of(path)
        models = published(model) if model else Models()
        served = next((each for each in (models.live, models.previous) if each and each.run == path.name), None)
        return run.with_thresholds(served.thresholds) if served else run

    @classmethod
    def write(cls, path: Path, about: RunDescription, dataset: CachedDataset, tensors: Mapping[str, Tensor]) -> "Run":
        """The description comes last: a folder that has it is whole."""
        about = about.model_copy(update={"weights": digest_bytes(weights := tensor_bytes(tensors))})
        files = {_dataset_file(place): features.as_bytes() for place, features in enumerate(dataset)}
        files |= {WEIGHTS: weights, "history.json": json_bytes(about.history)}
        settings = yaml.safe_dump(about.settings.model_dump(), sort_keys=False, allow_unicode=True)
        files |= {"config.yaml": settings.encode(), RUN_FILE: about.as_bytes()}
        write_files({path / name: content for name, content in files.items()})
        return cls(path, about)

    def with_dataset(self, dataset: CachedDataset) -> "Run":
        """Note where its photos, backbones and cached rows are now, if they have moved."""
        with suppress(Damaged):
            if [features.as_json() for features in self.dataset] == [features.as_json() for features in dataset]:
                return self
        write_files({self.path / _dataset_file(place): features.as_bytes() for place, features in enumerate(dataset)})
        return Run(self.path, self.about)

    @property
    def thresholds(self) -> dict[str, float | None]:
        return self.about.settings.menu.thresholds

    def with_thresholds(self, thresholds: Mapping[str, float | None]) -> "Run":
        settings = self.about.settings.updated({"menu": thresholds})
        return Run(self.path, self.about.model_copy(update={"settings": settings}))

    @cached_property
    def config(self) -> Config:
        """Its settings, with its inputs where they were last seen. `compute` described another machine."""
        inputs = fixed_settings(self.dataset.main.header.settings)
        own = {"views": self.about.settings.views, "backbone": self.dataset.backbone_setting}
        return build(self.about.settings.model_dump(exclude={"compute"}), inputs, own)

    @cached_property
    def dataset(self) -> CachedDataset:
        """The labels and cache keys that it was trained beside, for each backbone."""
        files = map(_dataset_file, range(len(self.about.backbones)))
        return CachedDataset([CachedFeatures.load(self.path / name, RETRAIN) for name in files])

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        path = self.path / WEIGHTS
        if self.about.format_version == 1:
            return upgraded_tensors(load_format_1(path, RETRAIN)[0])
        if not (path.is_file() and digest_bytes(content := path.read_bytes()) == self.about.weights):
            raise Damaged(f"{path} is damaged or missing, or is another run's. {RETRAIN}")
        if self.about.format_version > 2:
            return load(content)
        classes, temperature = len(self.about.vocabulary.labels), self.about.calibrated.plain.temperature
        return with_held_out_scores(upgraded_tensors(load(content)), classes, temperature)

    def tensors(self, group: str, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """The tensors whose names start with `group` and a dot, under the rest of their names."""
        prefix = f"{group}."
        return {
            name.removeprefix(prefix): value.to(device)
            for name, value in self._tensors.items()
            if name.startswith(prefix)
        }

    @cached_property
    def encoding(self) -> str:
        """It begins the keys of its menu's examples: the backbones in use, then what else shapes a photo's vector."""
        places, kind = range(len(self.dataset.by_backbone)), "pooled"
        if self.about.stage == "locate":
            kind = "crops" if self.tensors("method").get("stand_apart") else "patches"
        used = [self.dataset[place] for place in places if kind != "pooled" or self.tensors(f"prototypes.{place}")]
        used = used or [self.dataset.main]
        backbones = digest_value([kind, *(each.backbone.identity for each in used)])
        return f"{backbones} {'+'.join(each.precision for each in used)}-{self.about.format_version} "

    def check_source(self) -> None:
        """Weights must not be run by other code than trained them. Between releases, `version` sees to that."""
        if self.about.method_version > method_class(self.about.stage).version:
            raise PipelineError(f"The run {self.path} holds a newer release's `{self.about.stage}`. Upgrade pipeline.")
        if self.about.source_edits != source_edits(self.about.stage):
            raise PipelineError(
                f"The code of `{self.about.stage}` in pipeline/methods/ was edited after the run {self.path} was "
                "trained. Put it back as it was, or train again."
            )

    def same_dataset(self, other: "Run") -> bool:
        """Whether the two were trained on the same dataset, however it has changed or moved."""
        ours, theirs = (set(zip(run.dataset.digests, run.dataset.manifest.labels)) for run in (self, other))
        return self.config.dataset == other.config.dataset or 2 * len(ours & theirs) > min(len(ours), len(theirs))

    def copy_to(self, folder: Path) -> None:
        """Copy the run without its menu, whole or not at all."""
        datasets = map(_dataset_file, range(len(self.dataset.by_backbone)))
        names = ["config.yaml", "history.json", WEIGHTS, *datasets, RUN_FILE]
        write_files({folder / name: (self.path / name).read_bytes() for name in names})


def _dataset_file(place: int) -> str:
    return f"dataset-{place}.json.gz" if place else "dataset.json.gz"


def has_menu(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (RECORD, JOURNAL, ADDITIONS))


def delete_journal(folder: Path) -> None:
    """Call it only when a record holds all that the journal did."""
    shutil.rmtree(folder / JOURNAL_PHOTOS, ignore_errors=True)
    for name in (JOURNAL, ADDITIONS):
        (folder / name).unlink(missing_ok=True)


def earlier_copy(folder: Path) -> Run | None:
    """The run that a folder holds a copy of. Any other content is refused."""
    if not (
        folder.exists() and set(folder.iterdir()) - {folder / JOURNAL_PHOTOS, folder / RECORD, *folder.glob(UNFINISHED)}
    ):
        return None
    if not is_ours(folder / RUN_FILE, "run"):
        raise PipelineError(f"{folder} holds other files. Give --out a new or empty folder.")
    return Run.open(folder)


def resolved_sections(stage: str, config: Config) -> Settings:
    """The method's settings with every default written out, so that a later default cannot change a saved run."""
    return {section.key: config.section(section).model_dump() for section in method_class(stage).sections}


def run_identity(
    stage: str, method: Method, config: Config, cache: Cache, dataset: CachedDataset, parent: Run | None
) -> str:
    def made_by(spec: FeatureSpec) -> object:
        """A feature's recipe, and the photos and maps that went into it."""
        features = dataset[spec.backbone]
        recipe = cache.shard_set(features.header.shelves[spec.extractor]).recipe
        while spec.kind == "pooled" and recipe["stage"] == spec.extractor:  # The tokens' form does not touch it.
            (recipe,) = recipe["needs"]
        return recipe, features.keys[spec.extractor]

    kind = method_class(stage)
    # The seed that is really used stands for the settings that choose it.
    settings = {key: {**values, "seed": None} for key, values in resolved_sections(stage, config).items()}
    fitting = [settings, kind.seed(config), config.menu.model_dump(), list(map(digest_file, kind.files(config)))]
    data = [list(map(made_by, method.reads)), dataset.manifest.labelling]
    # Format 5 changed only how corrections are kept, so a run without any need not be trained again.
    version = FORMAT_VERSION if corrected_rows(dataset.manifest) else 4
    edits = [source_edits(stage)] if source_edits(stage) else []
    return digest_value([version, stage, kind.version, fitting, parent and parent.about.weights, data, *edits])
