"""The parts of the page that show photos, with their views and where the fusion attends (SalientFusion's Fig. 5)."""

import base64
import io
import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from pipeline.data.images import Unreadable, as_rgb, decode, read_file
from pipeline.encoders.views import depth_view, foreground_view, unpack_mask
from pipeline.methods.salientfusion.model import SalientFusion
from pipeline.scoring.graded import Graded
from pipeline.scoring.graded_trays import GradedTrays
from pipeline.utils.digests import digest_bytes
from pipeline.workflows.evaluator import Evaluator
from pipeline.workflows.report.cards import Line, confused, in_words, tray_lines
from pipeline.workflows.review import review_cached

SIDE = 320

CONFUSIONS, MISTAKEN, EXAMPLES, MISTAKES, RIGHT, REVIEWED, ALIKE = 8, 4, 2, 18, 6, 18, 12


@dataclass(frozen=True)
class Picture:
    file: str
    address: str = ""
    fault: str = ""
    views: dict[str, str] = field(default_factory=dict)


class Pictures:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.cached = evaluator, evaluator.run.dataset.main
        self._folder = os.path.commonpath([os.path.dirname(image) for image in self.cached.manifest.images])

    def __call__(self, row: int, views: bool = False) -> Picture:
        file = os.path.relpath(path := self.cached.manifest.images[row], self._folder)
        try:
            if digest_bytes(content := read_file(path)) != self.cached.digests[row]:
                raise Unreadable("its file has been replaced since the run was trained")
            photo = as_rgb(decode(content))
        except Unreadable as error:
            return Picture(file, fault=str(error))
        others = (
            {name: _address(Image.fromarray(view)) for name, view in self._views(row, photo).items()} if views else {}
        )
        photo.thumbnail((SIDE, SIDE))
        return Picture(file, _address(photo), views=others)

    def _views(self, row: int, photo: Image.Image) -> dict[str, np.ndarray]:
        evaluator, cached, views = self.evaluator, self.cached, {}
        pixels, box = (torch.tensor(part)[None] for part in cached.backbone.frame.cut(photo))

        def stored(extractor: str, array: str) -> torch.Tensor:
            return torch.from_numpy(cached.rows(evaluator.cache, extractor)[[row]].read(array))

        if "masks" in cached.keys:
            views["foreground"] = foreground_view(pixels, box, unpack_mask(stored("masks", "mask")))[0][0].numpy()
        if "depth" in cached.keys:
            views["depth"] = depth_view(box, stored("depth", "depth"), cached.backbone.frame.size)[0].numpy()
        if isinstance(method := evaluator.model.method, SalientFusion) and method.fusion:
            with torch.no_grad(), method.context.hardware.heads():
                features = next(evaluator.source(np.array([row])).stream(method.reads))
                weights = method.fusion.summary(method.by_view(features))[1][0, 1:]
            views["attention"] = _heat(pixels[0].numpy(), weights.float().cpu().numpy())
        return views


def _heat(pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The photo in grey, under colours that run from its least attended patch to its most."""
    grid = ((weights - weights.min()) / max(np.ptp(weights), 1e-9)).reshape(math.isqrt(len(weights)), -1)
    heat = np.asarray(Image.fromarray(grid).resize(pixels.shape[:2], Image.Resampling.BICUBIC)).clip(0, 1)
    return (0.4 * pixels.mean(-1, keepdims=True) + 0.6 * 255 * colormaps["inferno"](heat)[..., :3]).astype(np.uint8)


def _address(picture: Image.Image) -> str:
    picture.save(out := io.BytesIO(), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(out.getvalue()).decode()


class Gallery:
    def __init__(self, evaluator: Evaluator, rows: np.ndarray, graded: Graded) -> None:
        self.evaluator, self.rows, self.answers, self.counts = evaluator, rows, graded.answers, graded.counts
        self.items, self.picture, self._right = evaluator.head.items, Pictures(evaluator), graded.right
        self.names = [item.name for item in self.items]
        self.trays = graded.portions if isinstance(graded, GradedTrays) else None
        self.wrong = sorted(np.flatnonzero(~self._right).tolist(), key=self._sureness, reverse=True)
        self.turned_away = list(filter(self._is_turned_away, range(len(rows))))

    def _sureness(self, place: int) -> float:
        return bill.confidence if (bill := self.answers.bills[place]) else self.answers.probabilities[place, 0]

    def _is_turned_away(self, place: int) -> bool:
        """Whether food of ours was called off the menu, or unknown."""
        bill, (_, shown) = self.answers.bills[place], self.counts[place]
        return bool(shown) and bool(self.answers.off_menu[place] or (bill and bill.unknown))

    def mistakes(self) -> list[dict[str, Any]]:
        return list(map(self._card, self.wrong[:MISTAKES]))

    def not_recognised(self) -> list[dict[str, Any]]:
        return list(map(self._card, self.turned_away[:RIGHT]))

    def right(self) -> list[dict[str, Any]]:
        """Drawn at random, so they are no pick of the best."""
        return list(map(self._card, np.random.default_rng(0).permutation(np.flatnonzero(self._right))[:RIGHT]))

    def _lines(self, place: int) -> list[Line]:
        if self.trays is not None:
            return tray_lines(self.answers.bills[place], self.trays[place])
        ranked = zip(self.answers.choices[place, :3], self.answers.probabilities[place])
        return [Line("right" if dish in self.counts[place][1] else "wrong", dish, chance) for dish, chance in ranked]

    def _card(self, place: int) -> dict[str, Any]:
        shown = self.counts[place][1]
        return {
            "truth": in_words(shown, self.names),
            "unseen": any(not self.items[dish].trained for dish in shown),
            "unsure": bool(self.answers.unsure[place]),
            "picture": self.picture(self.rows[place], views=True),
            "lines": [
                ("food" if line.kind == "unknown" else self.names[line.dish], line) for line in self._lines(place)
            ],
        }

    def confusions(self) -> tuple[list[list[dict[str, Any]]], int]:
        """The classes that are taken for each other most, each with one or both ways, and how many such there are."""
        places = defaultdict[frozenset[int], dict[tuple[int, int], list[int]]](dict)
        for place in self.wrong:
            answered, shown = self.counts[place]
            for way in product(shown, answered) if self.trays is None else confused(self._lines(place)):
                places[frozenset(way)].setdefault(way, []).append(place)
        ranked = sorted(places.values(), key=lambda ways: -sum(map(len, ways.values())))[:CONFUSIONS]
        return [
            [self._way(*way, ways[way]) for way in sorted(ways, key=lambda way: -len(ways[way]))] for ways in ranked
        ], len(places)

    def _way(self, truth: int, guess: int, places: list[int]) -> dict[str, Any]:
        """On trays, each photo has a box round the portion that is meant."""
        manifest, other = self.evaluator.manifest, self.items[guess].label
        rows = (row for row in range(len(manifest)) if other in manifest.shown(row))
        examples = sorted(rows, key=lambda row: (len(manifest.shown(row)), manifest.splits[row] != "train"))[:EXAMPLES]

        def mistaken(place: int) -> list[tuple[str, Line]]:
            lines = self._lines(place)
            missed = (line for line in lines if (line.kind, line.dish) == ("missed", truth))
            invented = [line for line in lines if line.kind == "invented"]
            return [("", line) for line in missed if (truth, guess) in confused([line, *invented])]

        def shown(row: int) -> list[tuple[str, Line]]:
            return [("", Line("right", guess, None, box)) for label, box in manifest.portions_of(row) if label == other]

        return {
            "truth": self.items[truth].name,
            "guess": self.items[guess].name,
            "count": len(places),
            "of": sum(truth in own for _, own in self.counts),
            "photos": [(self.picture(self.rows[place]), mistaken(place)) for place in places[:MISTAKEN]],
            "examples": [(self.picture(row), shown(row)) for row in examples],
        }

    def review(self) -> dict[str, Any]:
        evaluator, model = self.evaluator, self.evaluator.model
        found = review_cached(evaluator.cache, evaluator.run.dataset, model.context.each[model.pooled[0].backbone])
        row = {image: row for row, image in enumerate(evaluator.manifest.images)}
        return {
            "found": found,
            "doubtful": [(doubt, self.picture(row[doubt.image])) for doubt in found.doubtful[:REVIEWED]],
            "duplicates": [
                ([(found.splits[image], self.picture(row[image])) for image in group[:ALIKE]], group[ALIKE:])
                for group in found.duplicates[:REVIEWED]
            ],
        }
