"""Right and wrong predictions, each with its views and where the fusion attends (SalientFusion's Fig. 5)."""

import base64
import io
import math
import os
from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from pipeline.data.images import Unreadable, load_image
from pipeline.data.manifest import Pair
from pipeline.evaluation.candidates import Trial
from pipeline.frozen.views import depth_view, foreground_view, unpack_mask
from pipeline.methods.salientfusion.model import SalientFusion
from pipeline.training.evaluate import Judge

EACH = 6


@dataclass(frozen=True)
class Card:
    file: str
    truth: Pair
    unseen: bool
    guesses: list[tuple[Pair, float]]
    views: dict[str, str]
    """Pictures as data addresses."""
    fault: str | None


def gallery(judge: Judge, trial: Trial) -> dict[str, list[Card]]:
    """Photos are drawn at random, one for each pair at most, so the gallery is no pick of the best."""
    drawn = np.random.default_rng(0).permutation(len(trial.rows))[:512]
    sample = replace(trial, rows=trial.rows[drawn], truth=trial.truth[drawn])
    probabilities = np.exp(judge.log_probabilities(sample))
    chosen: dict[str, dict[int, Card]] = {"Right": {}, "Wrong": {}}
    images = judge.run.entry.manifest.images
    folder = os.path.commonpath([os.path.dirname(image) for image in images])
    for row, truth, scores in zip(sample.rows, sample.truth, probabilities):
        cards = chosen["Right" if scores.argmax() == truth else "Wrong"]
        if len(cards) < EACH and truth not in cards:
            try:
                views, fault = _views(judge, row), None
            except Unreadable as error:
                views, fault = {}, str(error)
            guesses = [(trial.pairs[column], float(scores[column])) for column in np.argsort(-scores)[:3]]
            file = os.path.relpath(images[row], folder)
            cards[truth] = Card(file, trial.pairs[truth], not trial.seen[truth], guesses, views, fault)
    return {title: list(cards.values()) for title, cards in chosen.items()}


def _views(judge: Judge, row: int) -> dict[str, str]:
    entry, frame = judge.run.entry, judge.run.backbone.frame
    pixels, box = (torch.tensor(part)[None] for part in frame.cut(load_image(entry.manifest.images[row])))

    def stored(stage: str, array: str) -> torch.Tensor:
        return torch.from_numpy(entry.rows(judge.cache, stage)[[row]].read(array))

    views = {"original": pixels[0].numpy()}
    if "masks" in entry.shelves:
        views["foreground"] = foreground_view(pixels, box, unpack_mask(stored("masks", "mask")))[0][0].numpy()
    if "depth" in entry.shelves:
        views["depth"] = depth_view(box, stored("depth", "depth"), frame.size)[0].numpy()
    if isinstance(method := judge.method, SalientFusion) and method.fusion:
        with torch.no_grad(), method.context.hardware.heads():
            weights = method.fusion.summary(next(judge.features(np.array([row])).in_order(1)))[1][0, 1:]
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
