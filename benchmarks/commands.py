"""The commands that need no model: `--help`, a usage error, `score` on a large matrix, and reading a long table."""

import time

import numpy as np
import support

from pipeline.data.table import read_table

IMAGES, ATTRIBUTES, OBJECTS, SEEN = 12_995, 115, 245, 1262


def main() -> None:
    options, generator = support.parser(__doc__).parse_args(), np.random.default_rng(0)
    result = {
        "--help, s": min(support.command("--help")[0] for _ in range(5)),
        "usage error, s": min(support.command("train", "--stage", "nonsense")[0] for _ in range(5)),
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
        read_table(folder / "labels.csv", None, 0)
        result["read and split a million rows, s"] = time.perf_counter() - started
    support.show(result, options.json)


if __name__ == "__main__":
    main()
