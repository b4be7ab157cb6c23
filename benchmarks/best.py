"""What each ingredient of `best` is worth on a cached dataset, and how `best` compares with single stages.

It reports on validation unless it is given `--split test`, so that choices can be made without seeing the test.
Validation has few unseen classes, so `--redraws` is the steadier guide to an ingredient's worth.
"""

from pathlib import Path

import support
from redraws import Redraws

from pipeline.config import read_settings
from pipeline.features.cache import Cache
from pipeline.methods.settings import BestSettings
from pipeline.scoring.metrics import measure, paired_difference
from pipeline.workflows.evaluator import Evaluator, Protocol
from pipeline.workflows.train import Trainer, train

ABLATIONS = {
    "without prior": {"best.ingredients": [name for name in BestSettings().ingredients if name != "prior"]},
    "without the subject in its prompts": {"best.templates": ["a photo of {}"]},
    "without folds": {"best.folds": 0},
    "quick": {"best.quick": True},
}


def redrawn(trainer: Trainer, draws: int) -> dict[str, str]:
    """`prior` has no row, since only validation can say what it is worth."""
    splits = Redraws(trainer)
    splits.draw(draws, components := list(splits.best.components))
    names = dict.fromkeys(component.ingredient for component in components if component.ingredient != "prior")
    rows = {
        f"without {name}": [component for component in components if component.ingredient != name] for name in names
    }
    return {name: splits.auc(kept) for name, kept in ({"everything": components} | rows).items()}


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
        return support.show(redrawn(Trainer.of(cache, options.runs, settings), options.redraws), options.json)
    rows = {"best": ("best", {})} | {stage: (stage, {}) for stage in options.stages}
    rows |= {} if options.no_ablations else {name: ("best", change) for name, change in ABLATIONS.items()}
    for name, (stage, change) in rows.items():
        evaluator, cells = (
            Evaluator(train(stage, settings | change, options.cache, options.runs), cache, Protocol()),
            [],
        )
        for split, world in ((split, world) for split in options.split for world in options.worlds):
            photos, top_candidates = evaluator.in_world(world).top_candidates(split)
            cells.append(f"{split} {world} {measure(top_candidates, photos.words)['auc']:.1f}")
            if best.setdefault((split, world), top_candidates) is not top_candidates and stage != "best":
                gain = paired_difference([best[split, world]], [top_candidates], photos.words)
                cells[-1] += " (best {:+.1f}, {:+.1f} to {:+.1f})".format(*gain)
        result[name] = "; ".join(cells)
    return support.show(result, options.json)


if __name__ == "__main__":
    main()
