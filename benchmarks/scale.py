"""Time and peak memory at 1× and 10× the photos, and a `precompute` with nothing to do on a large dataset.

Precompute uses a tiny backbone, so that the pipeline's own cost is what shows. Training reads ViT-L/14's full tokens.
"""

import time

import numpy as np
import support

from pipeline import api
from pipeline.serving.corrections import CorrectionStore


def menu_and_predict(adds: int, counts: tuple[int, int]) -> dict[str, float]:
    """Adding and saving dishes one by one, and then `predict` among all of them on few and on many photos."""
    result, times = {}, []
    with support.scratch() as folder:
        places = {"cache": folder / "cache", "runs": folder / "runs"}
        api.precompute(
            support.photos(folder, 64, (64, 48)),
            backbone=support.model("clip-tiny"),
            views=["original"],
            cache=places["cache"],
        )
        recognizer = api.Recognizer.load(run := api.train("best", **places))
        for number in range(adds):
            started = time.perf_counter()
            recognizer.add(f"dish {number}", folder / "images/0.jpg")
            recognizer.save()
            times.append(1000 * (time.perf_counter() - started))
        result |= {
            "first 100 adds, ms each": np.median(times[:100]),
            f"last 100 of {adds}, ms each": np.median(times[-100:]),
        }
        for count in counts:
            support.photos(folder / str(count), count, (64, 48))
            line = [
                "predict",
                folder / str(count) / "images",
                "--run",
                run,
                "--top",
                1,
                "--set",
                "compute.batch_size=64",
            ]
            result[f"predict {count}, s"], result[f"predict {count}, GB"] = support.command(*line)
    return result


def corrections(count: int) -> dict[str, float]:
    """Storing one correction after another, among 24 dishes."""
    with support.scratch() as folder:
        store, times = CorrectionStore(folder, 10**10), []
        for number in range(count):
            started = time.perf_counter()
            store.store(f"photo {number}".encode(), "JPEG", [f"dish {number % 24}"])
            times.append(1000 * (time.perf_counter() - started))
    return {
        "first 100 corrections, ms each": np.median(times[:100]),
        f"last 100 of {count} corrections, ms each": np.median(times[-100:]),
    }


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--photos", type=int, default=1000, help="1× for precompute")
    parser.add_argument("--training-photos", type=int, default=512, help="1× for training")
    parser.add_argument("--idle-photos", type=int, default=100_000)
    parser.add_argument("--menu-only", action="store_true")
    options = parser.parse_args()
    result = menu_and_predict(5000, (2000, 20_000)) | corrections(20_000)
    if options.menu_only:
        support.show(result, options.json)
        return
    model = ["--backbone", support.model("clip-tiny"), "--views", "original"]
    for count in (options.photos, 10 * options.photos, options.idle_photos):
        with support.scratch() as folder:
            line = [
                "precompute",
                "--dataset",
                support.photos(folder, count, (64, 48)),
                *model,
                "--cache",
                folder / "cache",
            ]
            line += ["--set", "compute.batch_size=64"]
            result[f"precompute {count}, s"], result[f"precompute {count}, GB"] = support.command(*line)
            result[f"nothing to do {count}, s"] = support.command(*line)[0]
    for count in (options.training_photos, 10 * options.training_photos):
        with support.scratch() as folder:
            support.random_cache(folder / "cache", "food", [count, 64], support.model("clip-l14"))
            line = ["train", "--stage", "fusion", "--cache", folder / "cache", "--runs", folder / "runs"]
            line += ["--set", "prompts.epochs=0", "--set", "fusion.epochs=1", "--set", "compute.resident_gb=0"]
            result[f"train {count}, s"], result[f"train {count}, GB"] = support.command(*line)
    support.show(result, options.json)


if __name__ == "__main__":
    main()
