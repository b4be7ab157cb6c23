"""On a trained run: what adapting does to skewed batches of the real-world test, or what a shortlist changes."""

from pathlib import Path

import numpy as np
import support

from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.scoring.candidates import EvaluationSet, evaluation_set
from pipeline.scoring.transduction import adapt
from pipeline.workflows.evaluator import Evaluator, Protocol

DRAWS = 50


def skewed(photos: EvaluationSet, logs: np.ndarray, vectors: np.ndarray) -> dict[str, float]:
    """Top-1 accuracy, plain and transductive, on batches drawn with unequal shares of the pairs."""
    generator, result = np.random.default_rng(0), {}
    rows = [np.flatnonzero(photos.truth == pair) for pair in np.unique(photos.truth)]

    def draw(counts: list[int]) -> np.ndarray:
        order = generator.permutation(len(rows))
        return np.concatenate([generator.permutation(rows[pair])[:count] for pair, count in zip(order, counts)])

    kinds = {
        "even": [15] * len(rows),
        "long tail": [-(-40 // n) for n in range(1, len(rows) + 1)],
        "three dishes": [15] * 3,
    }
    for kind, counts in (kinds | {"one dish": [15], "20 dishes, a photo each": [1] * 20}).items():
        batches = [draw(counts) for _ in range(DRAWS)]
        for name, how in (("plain", lambda logs, _: logs), ("transductive", adapt)):
            right = [(how(logs[batch], vectors[batch]).argmax(1) == photos.truth[batch]).mean() for batch in batches]
            result[f"{kind}: {name}"] = 100 * float(np.mean(right))
    return result


def shortlists(evaluator: Evaluator, count: int) -> dict[str, float]:
    """How often a shortlist changes either finalist of an open-world photo."""
    photos = evaluation_set(evaluator.manifest, "open", "test")
    drawn = np.random.default_rng(0).permutation(len(photos.rows))[:count]
    asked = evaluator.source(photos.rows[drawn]), photos.truth[drawn], photos.seen
    found = {size: evaluator.scorer(photos).top_candidates(*asked, shortlist=size)[0] for size in (None, 1, 5, 20, 100)}
    exact = found.pop(None)
    return {
        f"shortlist of {size}: % changed": 100
        * float(((f.seen_choice != exact.seen_choice) | (f.unseen_choice != exact.unseen_choice)).mean())
        for size, f in found.items()
    }


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--shortlists", type=int, metavar="PHOTOS", help="measure DebiasAT's shortlist instead")
    options = parser.parse_args()
    run, cache = Run.open(options.run), Cache(options.cache)
    with cache.reading():
        evaluator = Evaluator(run, cache, Protocol(world="real"))
        if options.shortlists:
            result = shortlists(evaluator, options.shortlists)
        else:
            photos, model = evaluation_set(evaluator.manifest, "real", "test"), evaluator.model
            vectors = model.whiten({model.pooled[0]: evaluator.source(photos.rows).read(model.pooled[0])}).cpu().numpy()
            result = skewed(photos, evaluator.log_probabilities(photos), vectors)
    support.show(result, options.json)


if __name__ == "__main__":
    main()
