"""On a trained run's real-world test: what example photos add, and what adapting does to skewed batches."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import support
from pipeline.evaluation.examples import ExampleWeights
from pipeline.training.evaluate import Evaluator, Protocol
from pipeline.training.finish import pooled_vectors
from pipeline.training.runs import Run

from pipeline.evaluation.candidates import EvaluationSet, evaluation_set
from pipeline.evaluation.curve import Finalists
from pipeline.evaluation.metrics import measure
from pipeline.evaluation.transduction import adapt
from pipeline.store.cache import Cache

DRAWS, RESERVED = 10, 5


def with_examples(run: Run, trial: EvaluationSet, logs: np.ndarray, vectors: np.ndarray) -> dict[str, float]:
    """Every unseen pair gets examples at once. Five of its photos are set aside whatever the number used."""
    weights, generator = ExampleWeights(**run.fit(names=False)["examples"]), np.random.default_rng(0)
    figures: dict[str, list[float]] = {}
    for _ in range(DRAWS):
        unseen = np.unique(trial.truth[~trial.seen[trial.truth]])
        aside = {pair: generator.permutation(np.flatnonzero(trial.truth == pair))[:RESERVED] for pair in unseen}
        asked = np.delete(np.arange(len(logs)), np.concatenate(list(aside.values())))
        for shots in (0, 1, RESERVED):
            examples = {pair: (vectors[rows[:shots]], True) for pair, rows in aside.items() if shots}
            finalists = Finalists.of(
                weights.apply(logs[asked], vectors[asked], examples), trial.truth[asked], trial.seen
            )
            seen, new = finalists.accuracies(np.zeros(1))
            for name, value in {
                "AUC": measure(finalists, trial.words)["auc"],
                "seen top-1": 100 * seen[0],
                "unseen top-1": 100 * new[0],
            }.items():
                figures.setdefault(f"{shots} photos: {name}", []).append(value)
    return {name: float(np.mean(values)) for name, values in figures.items()}


def skewed(trial: EvaluationSet, logs: np.ndarray, vectors: np.ndarray) -> dict[str, float]:
    """Top-1 accuracy, plain and transductive, on batches drawn with unequal shares of the pairs."""
    generator, result = np.random.default_rng(0), {}
    rows = [np.flatnonzero(trial.truth == pair) for pair in np.unique(trial.truth)]

    def draw(counts: list[int]) -> np.ndarray:
        order = generator.permutation(len(rows))
        return np.concatenate([generator.permutation(rows[pair])[:count] for pair, count in zip(order, counts)])

    kinds = {
        "even": [15] * len(rows),
        "long tail": [-(-40 // n) for n in range(1, len(rows) + 1)],
        "three dishes": [15] * 3,
    }
    for kind, counts in (kinds | {"one dish": [15], "20 dishes, a photo each": [1] * 20}).items():
        batches = [draw(counts) for _ in range(5 * DRAWS)]
        for name, how in (("plain", lambda logs, _: logs), ("transductive", adapt)):
            right = [(how(logs[batch], vectors[batch]).argmax(1) == trial.truth[batch]).mean() for batch in batches]
            result[f"{kind}: {name}"] = 100 * float(np.mean(right))
    return result


def shortlists(judge: Evaluator, photos: int) -> dict[str, float]:
    """How often a shortlist changes either finalist of an open-world photo."""
    from pipeline.training.scoring import PHOTOS_AT_ONCE, contest

    trial = evaluation_set(judge.run.entry.manifest, "open", "test")
    drawn = np.random.default_rng(0).permutation(len(trial.rows))[:photos]
    trial = replace(trial, rows=trial.rows[drawn], truth=trial.truth[drawn])
    found = {
        size: contest(judge.scorer(trial), judge.features(trial.rows).in_order(PHOTOS_AT_ONCE), trial, shortlist=size)[
            0
        ]
        for size in (None, 1, 5, 20, 100)
    }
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
        judge, trial = Evaluator(run, cache, Protocol("real")), evaluation_set(run.entry.manifest, "real", "test")
        if options.shortlists:
            result = shortlists(judge, options.shortlists)
        else:
            logs, vectors = (
                judge.log_probabilities(trial),
                run.space(pooled_vectors(cache, run.entry, trial.rows)).numpy(),
            )
            result = with_examples(run, trial, logs, vectors) | skewed(trial, logs, vectors)
    support.show(result, options.json)


if __name__ == "__main__":
    main()
