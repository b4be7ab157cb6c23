"""Train one stage under several settings, and show how each validates. It never looks at the test photos.

python benchmarks/trials.py hdaoe "" "hdaoe.mixing=true" "hdaoe.lr=1e-4 hdaoe.patience=2" --worlds closed open
"""

import re
from pathlib import Path

import support

from pipeline.config import read_settings
from pipeline.features.cache import Cache
from pipeline.scoring.metrics import measure
from pipeline.workflows.evaluator import Evaluator, Protocol
from pipeline.workflows.experiment import has_twin
from pipeline.workflows.train import train


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("stage")
    parser.add_argument("trials", nargs="+", help="each is some KEY=VALUE, parted by spaces")
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--runs", type=Path, default="runs")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="what all the trials share")
    parser.add_argument("--worlds", nargs="+", default=["closed", "real"])
    parser.add_argument("--twins", type=re.compile, help="also score without twins, as a table's `twins` finds them")
    options, result = parser.parse_args(), {}
    for trial in options.trials:
        settings = read_settings(assignments=[*options.set, *trial.split()])
        run = train(options.stage, settings, options.cache, options.runs)
        evaluator, about, cells = Evaluator(run, Cache(options.cache), Protocol()), run.about, []
        for world in options.worlds:
            photos, top_candidates = evaluator.in_world(world).top_candidates("val")
            cells.append(f"{world} {measure(top_candidates, photos.words)['auc']:.1f}")
            if options.twins:
                alone = top_candidates[~has_twin(evaluator.manifest, options.twins)[photos.rows]]
                cells[-1] += f" ({measure(alone, photos.words)['auc']:.1f} without twins)"
        epochs = " ".join(f"{epoch['auc']:.1f}" for epoch in about.history if epoch.get("auc") is not None)
        result[trial or "defaults"] = (
            f"{', '.join(cells)}; {about.seconds:.0f} s; epoch {about.best_epoch} of [{epochs}]"
        )
    support.show(result, options.json)


if __name__ == "__main__":
    main()
