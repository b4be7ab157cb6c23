"""What each ingredient of `best` is worth on a cached dataset, and how `best` compares with single stages.

It reports on validation unless it is given `--split test`, so that choices can be made without seeing the test.
Validation has few unseen classes, so `--redraws` is the steadier guide to an ingredient's worth.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import support
import torch
import torch.nn.functional as F

from pipeline.evaluation.curve import Finalists
from pipeline.evaluation.metrics import measure, paired_difference
from pipeline.methods.best.rounds import HoldOut
from pipeline.methods.best.settings import BestSettings
from pipeline.methods.best.stacking import stack
from pipeline.recognition.evaluator import Evaluator, Protocol
from pipeline.settings_file import read_settings
from pipeline.store.cache import Cache
from pipeline.training.train import Trainer, train

ABLATIONS = {
    "without prior": {"best.ingredients": [name for name in BestSettings().ingredients if name != "prior"]},
    "without the subject in its prompts": {"best.templates": ["a photo of {}"]},
    "without folds": {"best.folds": 0},
    "quick": {"best.quick": True},
}


def redrawn(trainer: Trainer, draws: int) -> dict[str, str]:
    """Mean AUC over splits of the training and validation photos, each without a fifth of the classes and of the rest.

    The first figure is among the classes that have photos there, the second among all that `best` ranks when fitting.
    """
    best, pool = trainer.build("best"), trainer.examples(trainer.manifest.rows("train", "val"))
    vectors = {spec: F.normalize(pool.source.read(spec), dim=-1) for spec in best.reads}
    best.choose_wording(vectors)
    labels, rounds = best.candidates(), []
    truth, rows = pool.truth(labels), torch.arange(len(labels))
    classes = {place: replace(each, rows=rows) for place, each in best.classes(labels).items()}
    hold_out = HoldOut(list(best.slots), best.ridges, vectors, classes, classes, *[torch.from_numpy(truth)] * 2)
    for draw in range(draws):
        generator = np.random.default_rng(draw // 5)
        unseen = generator.permutation(np.unique(truth))[draw % 5 :: 5]
        held = np.isin(truth, unseen) | (generator.permutation(len(truth)) % 5 == draw % 5)
        rounds.append(
            hold_out.fold(np.flatnonzero(~held), generator.permutation(np.flatnonzero(held))[:1000], 1 / draws)
        )
    owners, result = [slot.ingredient for slot, each in best.slots.items() for _ in each.scores], {}
    worlds = (np.where(np.isin(rows, truth), 0, -1e9), 0)
    for name in (None, *dict.fromkeys(owner for owner in owners if owner != "prior")):
        allowed = torch.tensor([owner != name for owner in owners])
        weights = stack([each.sample() for each in rounds], allowed, torch.zeros(len(owners)))[0]
        aucs = [
            [
                measure(
                    Finalists.of(r.blended(weights).numpy() + world, r.truth.numpy(), ~r.unseen.numpy()),
                    np.zeros((len(rows), 2)),
                    exact=True,
                )["auc"]
                for world in worlds
            ]
            for r in rounds
        ]
        result[f"without {name}" if name else "everything"] = "{:.1f}, {:.1f}".format(*np.mean(aucs, 0))
    return result


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--runs", type=Path, default="runs")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="such as dataset=... backbone=...")
    parser.add_argument("--split", choices=["val", "test"], nargs="+", default=["val"])
    parser.add_argument("--worlds", nargs="+", default=["closed", "real"])
    parser.add_argument("--stages", nargs="*", default=["zero-shot", "closed-form", "prompts", "fusion", "hdaoe"])
    parser.add_argument("--no-ablations", action="store_true")
    parser.add_argument("--redraws", type=int, help="compare the ingredients on this many splits without test photos")
    options = parser.parse_args()
    settings, cache, result, best = read_settings(assignments=options.set), Cache(options.cache), {}, {}
    if options.redraws:
        return support.show(redrawn(Trainer(cache, options.runs, settings), options.redraws), options.json)
    rows = {"best": ("best", {})} | {stage: (stage, {}) for stage in options.stages}
    rows |= {} if options.no_ablations else {name: ("best", change) for name, change in ABLATIONS.items()}
    for name, (stage, change) in rows.items():
        evaluator, cells = (
            Evaluator(train(stage, settings | change, options.cache, options.runs), cache, Protocol()),
            [],
        )
        for split, world in ((split, world) for split in options.split for world in options.worlds):
            photos, finalists = evaluator.in_world(world).finalists(split)
            cells.append(f"{split} {world} {measure(finalists, photos.words)['auc']:.1f}")
            if best.setdefault((split, world), finalists) is not finalists and stage != "best":
                gain = paired_difference([best[split, world]], [finalists], photos.words)
                cells[-1] += " (best {:+.1f}, {:+.1f} to {:+.1f})".format(*gain)
        result[name] = "; ".join(cells)
    return support.show(result, options.json)


if __name__ == "__main__":
    main()
