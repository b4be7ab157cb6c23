"""What int8 or a centre crop costs, on the validation photos of a cached dataset.

They are encoded again with the change. Both sets of vectors are then judged by one cross-validated linear classifier.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import support
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import KFold, cross_val_predict

from pipeline.config import read_settings
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.dataset import CachedDataset
from pipeline.features.precompute import encode_like
from pipeline.features.source import FeatureSpec, ShardSource
from pipeline.utils.hardware import Hardware

POOLED = FeatureSpec(0)


def right(vectors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    classifier = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3)
    return cross_val_predict(classifier, vectors, classes, cv=KFold(5, shuffle=True, random_state=0)) == classes


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("change", choices=["float32", "uncropped"])
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="such as dataset=... backbone=...")
    options, hardware = parser.parse_args(), Hardware.find("cpu")
    dataset, config = find_dataset(cache := Cache(options.cache), read_settings(assignments=options.set))
    features, rows = dataset[0], dataset.manifest.rows("val")
    if options.change == "float32":
        config = config.updated({"precision": "float32"})
    else:
        features = replace(features, backbone=replace(features.backbone, frame=features.backbone.frame.whole))
    changed = encode_like(dataset.manifest.keep(rows), CachedDataset([features]), [config], [POOLED], cache)

    sources = ShardSource(cache, dataset, rows, hardware), ShardSource(cache, changed, range(len(rows)), hardware)
    classes = np.array([str(dataset.manifest.labels[row]) for row in rows])
    before, after = (100.0 * right(source.read(POOLED).numpy(), classes) for source in sources)
    margin = 1.96 * (after - before).std() / len(rows) ** 0.5
    result = {"photos": len(rows), "top-1, as cached": before.mean(), f"top-1, {options.change}": after.mean()}
    support.show(result | {"half the 95% interval of their difference": margin}, options.json)


if __name__ == "__main__":
    main()
