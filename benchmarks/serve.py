"""A run's exports and their service, each beside `Recognizer.predict`. The run's cache must be at hand."""

import io
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import support
from PIL import Image

from pipeline import api
from pipeline.data.images import load_image
from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.serving.exported import Exported
from pipeline.workflows.evaluator import Evaluator, Protocol

CLIENTS = 32
LARGE = [
    ("JPEG", "RGB", (16320, 12240), {}),
    ("JPEG", "RGB", (12000, 9000), {"progressive": True}),
    ("PNG", "RGBA", (8000, 6200), {"compress_level": 1}),
    ("PNG", "L", (1, 49_000_000), {"compress_level": 1}),
    ("PNG", "RGB", (49, 1_000_000), {"compress_level": 1}),
    ("TIFF", "CMYK", (8000, 6200), {"compression": "tiff_adobe_deflate"}),
    ("WEBP", "RGB", (6000, 4100), {"method": 0}),
]


@contextmanager
def service(folder: Path) -> Iterator[tuple[httpx.Client, int]]:
    line = [sys.executable, "-m", "pipeline", "serve", folder, "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, cwd=support.ROOT) as process:
        try:
            with httpx.Client(base_url=process.stderr.readline().split()[-1], trust_env=False, timeout=120) as client:
                yield client, process.pid
        finally:
            process.terminate()


def under_load(folder: Path, photo: bytes, seconds: float) -> dict[str, object]:
    started = time.perf_counter()
    with service(folder) as (client, pid):
        client.post("/predict", files={"photo": photo}).raise_for_status()
        result: dict[str, object] = {"serve: start to first answer, s": time.perf_counter() - started}
        result["ms for /healthz, kept alive"] = 1000 * np.median(
            [support.seconds(lambda: client.get("/healthz")) for _ in range(20)]
        )
        statuses, memory, started = Counter[int](), [], time.perf_counter()

        def ask(_: int) -> None:
            while time.perf_counter() - started < seconds:
                statuses[client.post("/predict", files={"photo": photo}).status_code] += 1
                memory.append(support.memory(pid) / 1e6)

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, range(CLIENTS)))
        return result | {
            f"{CLIENTS} clients: photos/s": statuses[200] / (time.perf_counter() - started),
            f"{CLIENTS} clients: statuses": dict(statuses),
            "MB resident in each third of that time": [round(part.max()) for part in np.array_split(memory, 3)],
            "MB at the peak, with loading": support.memory(pid, "VmHWM") / 1e6,
        }


def large_photos(folder: Path) -> dict[str, object]:
    """The status, and the MB that one photo adds to a fresh service at its peak."""
    result: dict[str, object] = {}
    for kind, mode, size, options in LARGE:
        Image.new(mode, size, "gray").save(content := io.BytesIO(), kind, **options)
        with service(folder) as (client, pid):
            before = support.memory(pid)
            status = client.post("/predict", files={"photo": content.getvalue()}).status_code
            result[f"{kind} {mode} {size} {options}"] = status, round((support.memory(pid, "VmHWM") - before) / 1e6)
    return result


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("run", type=lambda path: Path(path).absolute())
    parser.add_argument("--cache", type=lambda path: Path(path).absolute(), default="cache")
    parser.add_argument("--photos", type=int, default=400, help="test photos to compare the answers on")
    parser.add_argument("--seconds", type=float, default=60)
    options, result = parser.parse_args(), {}
    # The cached features give `predict`'s answers without encoding each photo a third time.
    evaluator = Evaluator(Run.open(options.run), Cache(options.cache), Protocol(world="real"))
    rows, graded = evaluator.graded("test")
    drawn = np.random.default_rng(0).permutation(len(rows))[: options.photos]
    paths, graded = [evaluator.manifest.images[row] for row in rows[drawn]], graded[drawn]
    recognizer = api.Recognizer.load(options.run)
    recognizer.predict(paths[0])
    result["predict: top-1"] = 100 * graded.right.mean()
    result["predict: start to first answer, s"], result["predict: GB"] = support.command(
        "predict", paths[0], "--run", options.run
    )
    with support.scratch() as folder:
        for name, flags in {"float": [], "int8": ["--int8"]}.items():
            line = ["export", "--run", options.run, "--out", folder / name, "--cache", options.cache, *flags]
            result[f"{name}: export, s"] = support.command(*line)[0]
            exported = Exported.open(folder / name)

            def answer(path: str, exported: Exported = exported) -> tuple[int, bool]:
                probabilities, (off_menu,), _ = exported.run(exported.description.frame.cut(load_image(path))[0][None])
                return probabilities.argmax(), off_menu

            found, off_menu = np.array(list(map(answer, paths))).T
            # The two take turns, so that a machine whose speed drifts treats them alike.
            times = [[support.seconds(lambda f=f, p=p: f(p)) for f in (answer, recognizer.predict)] for p in paths[:12]]
            result |= {
                f"{name}: MB": (folder / name / "model.onnx").stat().st_size / 1e6,
                f"{name}: % agreeing": 100 * (found == graded.answers.choices[:, 0]).mean(),
                f"{name}: % agreeing on off_menu": 100 * (off_menu == graded.answers.off_menu).mean(),
                f"{name}: top-1": 100 * (found == graded.truth).mean(),
                f"{name}: ms for one photo, and predict's": (1000 * np.median(times, 0)).round().tolist(),
            }
        pixels = exported.description.frame.cut(load_image(paths[0]))[0][None]
        before = support.seconds(lambda: [exported.run(pixels) for _ in range(25)])
        result |= under_load(folder / "int8", Path(paths[0]).read_bytes(), options.seconds)
        result |= large_photos(folder / "int8")
        result["the bare graph: photos/s"] = 50 / (
            before + support.seconds(lambda: [exported.run(pixels) for _ in range(25)])
        )
    support.show(result, options.json)


if __name__ == "__main__":
    main()
