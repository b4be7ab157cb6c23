"""Runs of earlier formats, converted as they are opened."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.methods.base import Method
from pipeline.methods.closed_form import ClosedForm
from pipeline.methods.prototypes import Prototypes
from pipeline.methods.registry import method_class
from pipeline.methods.settings import BestSettings
from pipeline.model.upgrade_trays import Locate1, Locate2
from pipeline.utils.checksums import has_right_seal, has_seal
from pipeline.utils.digests import digest_bytes
from pipeline.utils.errors import Damaged

ESTIMATED = "centre|whitening|sums|text_centre|slope|intercept"


def upgraded_record(saved: Any, content: bytes) -> Any:
    """The fields of today's `run.json`, from the content of an earlier one. None if that is damaged."""
    match saved["format_version"]:
        case 1:
            saved = _from_format_1(saved)
        case 2:  # It begins with the digest of the rest.
            opening = f'{{"checksum": "{saved.pop("checksum")}", '.encode()
            if opening != f'{{"checksum": "{digest_bytes(content[len(opening) :])}", '.encode():
                return None
        case 3:  # An editor that trims lines takes its seal away, and leaves it whole.
            if has_seal(content) and not has_right_seal("run", content):
                return None
        case _:
            return None
    # These runs make no photo unsure for its look, and go on answering as they did.
    saved["settings"]["menu"] = {"keep": 0.9, "sure": None} | saved["settings"].get("menu", {})
    return saved


def without_retired_settings(fields: Any) -> Any:
    for name in ("finder", "box_steps"):
        fields["settings"].get("locate", {}).pop(name, None)
    return fields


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


def upgraded_tensors(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each form of a class's mean, as `ClassMeans` holds it."""
    tensors = {}
    for name, tensor in saved.items():
        name = re.sub(rf"(\.(?:means|neighbours)-[^.]+)\.({ESTIMATED})$", r"\1.estimator.\2", name)
        tensors[re.sub(r"^(prototypes\.\d+)\.whitening\.", r"\1.", name)] = tensor

    def owners(pattern: str) -> list[str]:
        return [match[1] for name in tensors if (match := re.fullmatch(pattern, name))]

    for own in owners(r"(prototypes\.\d+\.)sums"):
        tensors[f"{own}sums"] = tensors[f"{own}sums"] - tensors[f"{own}counts"][:, None] * tensors[f"{own}centre"]
        tensors[f"{own}usual"] = torch.tensor(0.7)  # It is about that on real photos.
    for own in owners(r"(.+\.plausibility-[^.]+\.)counts"):
        tensors[f"{own}usual"] = tensors[f"{own}attributes"].mean() + tensors[f"{own}objects"].mean()
    for own in owners(r"(method\..*)space\.centre"):  # `closed-form` stored its means and its regression whitened.
        undo = tensors[f"{own}space.whitening"].double().inverse()
        for old, new in {"means": "sums", "slope": "slope", "intercept": "intercept"}.items():
            tensors[f"{own}estimator.{new}"] = (tensors.pop(own + old).double() @ undo).float()
        for old in ("space.centre", "space.whitening", "text_centre"):
            tensors[f"{own}estimator.{old.removeprefix('space.')}"] = tensors.pop(own + old)
    return tensors


def with_held_out_scores(tensors: dict[str, Tensor], classes: int, temperature: float) -> dict[str, Tensor]:
    """Format 2 kept only each held-out photo's five likeliest classes. The others are taken to be far behind."""
    if "answers.rows" not in tensors:
        return tensors
    logs = tensors["answers.probabilities"].clamp(min=1e-300).log().float()
    scores = (logs[:, -1:] - 2).repeat(1, classes).scatter(1, tensors["answers.choices"], logs)
    return tensors | {"held_out.rows": tensors["answers.rows"], "held_out.scores": temperature * scores}


def load_format_1(path: Path, advice: str) -> tuple[dict[str, Tensor], Any]:
    """Its files hold a checksum of their values, and notes."""
    try:
        with safe_open(path, "pt") as file:
            metadata, digest = file.metadata() or {}, xxhash.xxh3_64()
            tensors = {name: file.get_tensor(name).clone() for name in sorted(file.keys())}
        for tensor in tensors.values():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        if metadata["checksum"] == digest.hexdigest():
            return tensors, json.loads(metadata["notes"])
    except (SafetensorError, ValueError, KeyError, RuntimeError, FileNotFoundError):
        pass
    raise Damaged(f"{path} is damaged or missing. {advice}")


def read_additions(path: Path, weights: str) -> dict[Label, np.ndarray]:
    """Each dish that the first release added, with its examples' pooled vectors. `weights` is the backbone's digest."""
    if not path.exists():
        return {}
    advice = "Restore it from a copy."
    tensors, notes = load_format_1(path, advice)
    try:
        if notes["weights"] == weights:
            return {Label(*pair): tensors[str(index)].numpy() for index, pair in enumerate(notes["pairs"])}
    except (KeyError, TypeError):
        pass
    raise Damaged(f"{path} is damaged, or was made with another backbone. {advice}")


def copies_by_features(prototypes: Prototypes, photos: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """As `find_copies`, from whitened vectors. Runs before format 5 kept no pixels of their corrections."""
    residuals = prototypes.residual(photos) @ prototypes.residual(known).T
    cosine, nearest = torch.minimum(photos @ known.T, residuals).max(1)
    return nearest, 1 - cosine < 0.7 * prototypes.usual


class Best1(ClosedForm):
    """`best` as it was: `closed-form` with an ensemble of prompts, and a share of the object's own text."""

    def describe(self, labels: Sequence[Label]) -> Tensor:
        settings = self.context.config.section(BestSettings)

        def ensemble(templates: Sequence[str], texts: Sequence[object]) -> Tensor:
            parts = [self.context.text.embed([t.replace("{}", str(text)) for text in texts]) for t in templates]
            return F.normalize(torch.stack(parts).sum(0), dim=-1)

        words = self.context.vocabulary.extended(labels)
        by_object = ensemble(settings.object_templates, words.objects)[[place for _, place in words.number(labels)]]
        return F.normalize(ensemble(settings.templates, labels) + settings.object_weight * by_object, dim=-1)


def stored_method(stage: str, version: int) -> type[Method]:
    earlier: dict[tuple[str, int], type[Method]] = {("best", 1): Best1, ("locate", 1): Locate1, ("locate", 2): Locate2}
    return earlier.get((stage, version)) or method_class(stage)
