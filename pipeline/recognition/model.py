"""A trained model in memory: its method, its prototypes and its calibration."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.config import Config
from pipeline.data.datasets import anchor, backbone_names
from pipeline.data.manifest import Label, Vocabulary
from pipeline.errors import Damaged, PipelineError
from pipeline.evaluation.calibration import Calibration
from pipeline.features.entry import Entry, fixed_settings
from pipeline.features.source import Features, FeatureSpec
from pipeline.features.text import TextEncoder
from pipeline.formats.run_1 import Best1
from pipeline.hardware import Hardware
from pipeline.methods.base import Context, Method
from pipeline.methods.prototypes import Prototypes
from pipeline.methods.registry import check_settings, method_class
from pipeline.methods.whitening import Whitening
from pipeline.recognition.names import Named
from pipeline.runs.record import RETRAIN, Calibrated
from pipeline.runs.run import Run

TEXTS = ".texts"
"""In the folder of runs, the store of encoded texts."""


def make_contexts(
    config: Config, entries: Sequence[Entry], vocabulary: Vocabulary, texts: Path | None
) -> list[Context]:
    """One for each backbone. `config` describes the first; each other keeps what its own `precompute` fixed."""
    hardware, names = Hardware.find(config.compute.device, config.precision), backbone_names(config.backbone)
    if len(names) != len(entries):
        raise PipelineError(f"This run has {len(entries)} backbones. Name them all, in order, joined with +.")
    contexts = []
    for place, (entry, name) in enumerate(zip(entries, names)):
        own = entry.header.settings
        fixed = fixed_settings(own) | {"views": [view for view in config.views if view in own.views]} if place else {}
        text = TextEncoder(entry.backbone, hardware, texts, name)
        contexts.append(
            Context(config.having(fixed, {"backbone": name}), vocabulary, entry.backbone, text, hardware, place)
        )
    return contexts


@dataclass
class Model:
    contexts: Sequence[Context]
    method: Method
    prototypes: list[Prototypes]
    """One for each backbone that the method reads. A run of format 1 has none."""
    whitening: Whitening
    """The space in which photos are compared with one another, on the first of those backbones."""
    calibrated: Calibrated = field(default_factory=Calibrated)
    names: bool = False

    @classmethod
    def load(
        cls, run: Run, settings: Mapping[str, Any] | None = None, names: bool = False, keep_texts: bool = False
    ) -> "Model":
        """With `keep_texts`, texts that are encoded go to the store that the run was trained beside, if it is there."""
        check_settings(settings or {})
        record, store = run.record, run.path.absolute().parent.parent / TEXTS
        if names and not record.calibrated.names:
            raise PipelineError("--names needs a run trained with a text tower, on compositions that have a `name`.")
        # `compute` described the machine that the run was trained on.
        config = Config.parse(record.settings.model_dump(exclude={"compute"})).having(anchor(settings or {}))
        texts = store if keep_texts and os.access(store, os.W_OK) else None
        contexts = make_contexts(config, run.entries, record.vocabulary, texts)
        for context in contexts:
            context.text.memory |= run.tensors(f"texts.{context.place}")
        kind = Best1 if (record.stage, record.format_version) == ("best", 1) else method_class(record.stage)
        method = kind.build(contexts)
        try:
            method.to(contexts[0].hardware.device).load_state_dict(run.tensors("method"))
            prototypes = [Prototypes(contexts[place]) for place in backbones_of(method) if record.calibrated.menu]
            for each in prototypes:
                each.load_state_dict(run.tensors(f"prototypes.{each.context.place}"))
            whitening = Whitening(record.backbones[backbones_of(method)[0]].width)
            whitening.to(contexts[0].hardware.device).load_state_dict(run.tensors("space"))
        except (RuntimeError, KeyError) as error:
            raise Damaged(f"The weights in {run.path} do not fit its settings, or those given. {RETRAIN}") from error
        method.requires_grad_(False)
        if names and record.calibrated.names:
            method = Named(method, contexts, dict(record.names), record.calibrated.names.weight)
        return cls(contexts, method, prototypes, whitening, record.calibrated, names)

    def tensors(self) -> dict[str, Tensor]:
        """What `load` reads."""
        groups = {"method": self.method.state_dict(), "space": self.whitening.state_dict()}
        groups |= {f"prototypes.{each.context.place}": each.state_dict() for each in self.prototypes}
        groups |= {f"texts.{context.place}": context.text.memory for context in self.contexts}
        return {f"{group}.{key}": value for group, state in groups.items() for key, value in state.items()}

    @property
    def vocabulary(self) -> Vocabulary:
        return self.contexts[0].vocabulary

    @property
    def calibration(self) -> Calibration:
        return self.calibrated.names.calibration if self.names and self.calibrated.names else self.calibrated.plain

    @property
    def off_menu_below(self) -> float:
        """The prototype score that the share `menu.keep` of held-out photos reached."""
        assert self.calibrated.menu
        return float(
            np.interp(100 * (1 - self.contexts[0].config.menu.keep), range(101), self.calibrated.menu.familiarity)
        )

    @property
    def pooled(self) -> list[FeatureSpec]:
        """The pooled vectors of the backbones that are in use."""
        return [FeatureSpec(place) for place in backbones_of(self.method)]

    @property
    def reads(self) -> list[FeatureSpec]:
        return sorted({*self.pooled, *self.method.reads})

    def evidence(self, features: Features) -> Tensor:
        """The prototypes' side of some photos, with all backbones side by side."""
        return torch.cat([each.evidence(features[each.spec]) for each in self.prototypes], dim=1) / len(self.prototypes)

    def trained_directions(self, labels: Sequence[Label]) -> Tensor:
        """The prototypes of some classes as training left them, to multiply `evidence` by."""
        return torch.cat(
            [each.directions(each.describe(labels), *each.trained(labels)) for each in self.prototypes], dim=1
        )


def backbones_of(method: Method) -> list[int]:
    return sorted({spec.backbone for spec in method.reads})
