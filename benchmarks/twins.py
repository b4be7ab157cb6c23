"""Each row of a UT-Zappos table again, on the test photos whose product has no other colour in training.

It reads the JSON that `pipeline experiment` wrote, or one run. A photo's name starts with its product's number.
"""

import re
from pathlib import Path

import numpy as np
import support

from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.scoring.metrics import measure
from pipeline.workflows.evaluator import Evaluator
from pipeline.workflows.experiment import MeasuredTable


def both(run: str, cache: Path) -> list[float]:
    evaluator = Evaluator(Run.open(run), Cache(cache))
    (photos, candidates), manifest = evaluator.top_candidates("test"), evaluator.manifest
    products = np.array([re.search(r"(\d+)\.\d+\.jpg$", image)[1] for image in manifest.images])
    twin = np.isin(products[photos.rows], products[manifest.rows("train")])
    return [
        *(measure(each, photos.words)["auc"] for each in (candidates, candidates[~twin])),
        100 * twin[photos.seen[photos.truth]].mean(),
    ]


def rows(path: Path) -> dict[str, list[str]]:
    if path.is_dir():
        return {path.name: [str(path)]}
    return {row.label: row.runs for row in MeasuredTable.model_validate_json(path.read_bytes()).rows}


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("table", type=Path, help="or a run")
    parser.add_argument("--cache", type=Path, default="cache")
    options, result = parser.parse_args(), {"": "closed AUC, the same without twins, % of seen test photos with one"}
    for label, runs in rows(options.table).items():
        result[label] = np.mean([both(run, options.cache) for run in runs], 0).round(1).tolist()
    support.show(result, options.json)


if __name__ == "__main__":
    main()
