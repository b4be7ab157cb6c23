"""Right and wrong predictions, with their views and where the fusion attends (SalientFusion's Fig. 5)."""

import base64
import io
import math
import os
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from pipeline.assessment.evaluator import Evaluator
from pipeline.data.images import Unreadable, load_image
from pipeline.evaluation.graded import Graded
from pipeline.frozen.views import depth_view, foreground_view, unpack_mask
from pipeline.methods.salientfusion.model import SalientFusion

EACH = 6


@dataclass(frozen=True)
class Card:
    file: str
    truth: str
    unseen: bool
    guesses: list[tuple[str, float]]
    views: dict[str, str]
    """Pictures as data addresses."""
    fault: str | None


def gallery(evaluator: Evaluator, rows: np.ndarray, names: list[str], answers: Graded) -> dict[str, list[Card]]:
    """Each part shows a dish once at most. The first two are drawn at random, so they are no pick of the best."""
    manifest, seen = evaluator.manifest, set(evaluator.model.vocabulary.seen)
    folder = os.path.commonpath([os.path.dirname(image) for image in manifest.images])

    def cards(places: np.ndarray) -> list[Card]:
        return list(map(card, places[np.sort(np.unique(answers.truth[places], return_index=True)[1])][:EACH]))

    def card(place: int) -> Card:
        row = rows[place]
        try:
            views, fault = _views(evaluator, row), None
        except Unreadable as error:
            views, fault = {}, str(error)
        guesses = [
            (names[c], float(p))
            for c, p in zip(answers.answers.choices[place, :3], answers.answers.probabilities[place])
        ]
        file, unseen = os.path.relpath(manifest.images[row], folder), manifest.labels[row] not in seen
        return Card(file, names[answers.truth[place]], unseen, guesses, views, fault)

    drawn, surest = np.random.default_rng(0).permutation(len(rows)), np.argsort(-answers.answers.probabilities[:, 0])
    return {
        "right": cards(drawn[answers.right[drawn]]),
        "wrong": cards(drawn[~answers.right[drawn]]),
        "worst": cards(surest[~answers.right[surest]]),
    }


def _views(evaluator: Evaluator, row: int) -> dict[str, str]:
    entry = evaluator.run.entries[0]
    frame = entry.backbone.frame
    pixels, box = (torch.tensor(part)[None] for part in frame.cut(load_image(entry.manifest.images[row])))

    def stored(extractor: str, array: str) -> torch.Tensor:
        return torch.from_numpy(entry.rows(evaluator.cache, extractor)[[row]].read(array))

    views = {"original": pixels[0].numpy()}
    if "masks" in entry.keys:
        views["foreground"] = foreground_view(pixels, box, unpack_mask(stored("masks", "mask")))[0][0].numpy()
    if "depth" in entry.keys:
        views["depth"] = depth_view(box, stored("depth", "depth"), frame.size)[0].numpy()
    if isinstance(method := evaluator.model.method, SalientFusion) and method.fusion:
        with torch.no_grad(), method.context.hardware.heads():
            features = next(evaluator.source(np.array([row])).stream(method.reads))
            weights = method.fusion.summary(method.by_view(features))[1][0, 1:]
        views["attention"] = _heat(views["original"], weights.float().cpu().numpy())
    return {name: _address(view) for name, view in views.items()}


def _heat(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The photo in grey, under colours that run from its least attended patch to its most."""
    grid = ((weights - weights.min()) / max(np.ptp(weights), 1e-9)).reshape(math.isqrt(len(weights)), -1)
    heat = np.asarray(Image.fromarray(grid).resize(pixels.shape[:2], Image.Resampling.BICUBIC)).clip(0, 1)
    return (0.4 * pixels.mean(-1, keepdims=True) + 0.6 * 255 * colormaps["inferno"](heat)[..., :3]).astype(np.uint8)


def _address(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(out := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(out.getvalue()).decode()
