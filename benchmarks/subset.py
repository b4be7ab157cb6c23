"""Lay out UT-Zappos, MIT-States or C-GQA again with fewer training and validation photos, and all test photos.

They are drawn at random: UT-Zappos lists its photos by product, so the first ones are much alike.
"""

import argparse
import math
import random
from collections import Counter
from pathlib import Path

import torch

SPLIT = "compositional-split-natural"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("out", type=Path, help="a new folder, to give as data.root")
    parser.add_argument("--most", type=int, default=200, help="training photos of each pair")
    parser.add_argument("--most-val", type=int, default=math.inf, help="validation photos of each pair")
    parser.add_argument("--seed", type=int, default=0)
    options, counts, kept = parser.parse_args(), Counter[tuple[str, str, str]](), []
    most = {"train": options.most, "val": options.most_val}
    rows = torch.load(options.root / f"metadata_{SPLIT}.t7", weights_only=True)
    for row in random.Random(options.seed).sample(rows, len(rows)):
        counts[kind := (row["attr"], row["obj"], row["set"])] += 1
        if counts[kind] <= most.get(row["set"], math.inf):
            kept.append(row)
    options.out.mkdir()
    for name in ("images", SPLIT):
        (options.out / name).symlink_to((options.root / name).absolute())
    torch.save(sorted(kept, key=lambda row: row["image"]), options.out / f"metadata_{SPLIT}.t7")


if __name__ == "__main__":
    main()
