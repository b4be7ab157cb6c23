"""The commands that need no model: `--help`, a usage error, `score` on a large matrix, a long table, refusals."""

import time

import numpy as np
import support

from pipeline.config import build
from pipeline.data.datasets import read_dataset

IMAGES, ATTRIBUTES, OBJECTS, SEEN = 12_995, 115, 245, 1262


def main() -> None:
    options, generator = support.parser(__doc__).parse_args(), np.random.default_rng(0)
    result = {
        "--help, s": min(support.command("--help")[0] for _ in range(5)),
        "usage error, s": min(support.command("train", "--stage", "nonsense", status=2)[0] for _ in range(5)),
    }
    with support.scratch() as folder:
        pairs = np.argwhere(np.ones((ATTRIBUTES, OBJECTS)))
        seen = generator.permutation(len(pairs)) < SEEN
        truth = np.concatenate([generator.choice(np.flatnonzero(kind), IMAGES // 2 + 1) for kind in (seen, ~seen)])[
            :IMAGES
        ]
        scores = generator.standard_normal((IMAGES, len(pairs)), np.float32)
        scores[np.arange(IMAGES), truth] += 3.5
        np.savez(folder / "scores.npz", scores=scores, truth=truth, pairs=pairs, seen=seen)
        del scores
        load = min(support.seconds(lambda: np.load(folder / "scores.npz")["scores"]) for _ in range(2))
        whole, peak = support.command("score", folder / "scores.npz")
        result |= {"np.load, s": load, "score, s": whole, "score / load": whole / load, "score, peak GB": peak}

        rows = (f"images/{i}.jpg,method {i % 16},ingredient {i % 117}\n" for i in range(1_000_000))
        (folder / "labels.csv").write_text("image,attribute,object\n" + "".join(rows))
        started = time.perf_counter()
        read_dataset(build({"dataset": folder / "labels.csv"}), folder)
        result["read and split a million rows, s"] = time.perf_counter() - started

        rows = (f"{i}.jpg,a{i},o{i}\n" for i in range(1_000_000))
        (folder / "ids.csv").write_text("image,attribute,object\n" + "".join(rows))
        (folder / "bomb.yaml").write_text(
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))
        )
        for name, line in {
            "a million distinct labels": ["check", "--dataset", folder / "ids.csv"],
            "nested aliases": ["check", "--config", folder / "bomb.yaml"],
            "a search of 20,000 words": ["search", "word " * 20_000],
            "a width of 10⁹": ["train", "--stage", "hdaoe", "--set", "hdaoe.width=1000000000"],
        }.items():
            result[f"refusing {name}, s"], result[f"refusing {name}, GB"] = support.command(*line, status=1)
    support.show(result, options.json)


if __name__ == "__main__":
    main()
