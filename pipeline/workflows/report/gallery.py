"""The parts of the page that show photos: confusions, mistakes, right answers, and what `review` finds."""

from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np

from pipeline.scoring.graded import Graded
from pipeline.scoring.trays import GradedTrays
from pipeline.workflows.evaluator import Evaluator
from pipeline.workflows.report.pictures import Pictures
from pipeline.workflows.review import review_cached

CONFUSIONS, MISTAKEN, EXAMPLES, MISTAKES, RIGHT, REVIEWED = 8, 4, 2, 18, 6, 18


class Gallery:
    def __init__(self, evaluator: Evaluator, rows: np.ndarray, graded: Graded | GradedTrays) -> None:
        self.evaluator, self.rows, self.answers, self.lists = evaluator, rows, graded.answers, graded.lists
        self.items, self.picture, self._right = evaluator.classifier.items, Pictures(evaluator), graded.right
        self.wrong = sorted(np.flatnonzero(~self._right).tolist(), key=self._sureness, reverse=True)

    def _sureness(self, place: int) -> float:
        """Of a photo's surest wrong answer. A dish that was only missed counts as 0."""
        if (portions := self.answers.portions[place]) is None:
            return self.answers.probabilities[place, 0]
        return max((each.probability for each in portions if each.dish not in self.lists[place][1]), default=0)

    def mistakes(self) -> list[dict[str, Any]]:
        return list(map(self._card, self.wrong[:MISTAKES]))

    def right(self) -> list[dict[str, Any]]:
        """Drawn at random, so they are no pick of the best."""
        return list(map(self._card, np.random.default_rng(0).permutation(np.flatnonzero(self._right))[:RIGHT]))

    def _card(self, place: int) -> dict[str, Any]:
        shown, portions = self.lists[place][1], self.answers.portions[place]
        ranked = zip(self.answers.choices[place, :3], self.answers.probabilities[place], [None] * 3)
        return {
            "truth": ", ".join(self.items[dish].name for dish in sorted(shown)) or "nothing",
            "unseen": any(not self.items[dish].trained for dish in shown),
            "picture": self.picture(self.rows[place], views=True),
            "guesses": [
                {"name": self.items[dish].name, "probability": probability, "right": dish in shown, "box": box}
                for dish, probability, box in (ranked if portions is None else portions)
            ],
        }

    def confusions(self) -> list[dict[str, Any]]:
        """A dish that was missed in a photo, and one that was wrongly answered there."""
        places, photos = defaultdict(list), defaultdict(list)
        for place in self.wrong:
            answered, shown = self.lists[place]
            for pair in product(shown - answered, answered - shown):
                places[pair].append(place)
        manifest = self.evaluator.manifest
        for row in sorted(range(len(manifest)), key=lambda r: (len(manifest.shown(r)), manifest.splits[r] != "train")):
            for label in manifest.shown(row):
                photos[label].append(row)
        return [
            {
                "truth": self.items[truth].name,
                "guess": self.items[guess].name,
                "count": len(own),
                "of": sum(truth in shown for _, shown in self.lists),
                "photos": [self.picture(self.rows[place]) for place in own[:MISTAKEN]],
                "examples": list(map(self.picture, photos[self.items[guess].label][:EXAMPLES])),
            }
            for (truth, guess), own in sorted(places.items(), key=lambda each: -len(each[1]))[:CONFUSIONS]
        ]

    def review(self) -> dict[str, Any]:
        evaluator, model = self.evaluator, self.evaluator.model
        found = review_cached(evaluator.cache, evaluator.run.entries, model.contexts[model.pooled[0].backbone])
        row = {image: row for row, image in enumerate(evaluator.manifest.images)}
        return {
            "found": found,
            "doubtful": [(doubt, self.picture(row[doubt.image])) for doubt in found.doubtful[:REVIEWED]],
            "duplicates": [
                (len(group), [(found.splits[image], self.picture(row[image])) for image in group[:MISTAKEN]])
                for group in found.duplicates[:REVIEWED]
            ],
        }
