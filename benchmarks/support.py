"""Inputs for the benchmarks: the real architectures with random weights, made-up photos, and caches of random tokens.

Speed and memory do not depend on what the weights are, so nothing is downloaded.
"""

import argparse
import io
import json
import logging
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).absolute().parent.parent
sys.path.insert(0, str(ROOT))
os.environ.setdefault("TQDM_DISABLE", "1")  # tqdm reads it when it is imported.

MODELS = Path(tempfile.gettempdir()) / f"pipeline-benchmark-models-{os.getuid()}"
SIZE = (16, 118, 54)
"""The attributes, objects and training pairs of a random cache, as in CZSFood-164."""


def parser(description: str | None) -> argparse.ArgumentParser:
    logging.getLogger("pipeline").setLevel(logging.ERROR)
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--json", action="store_true", help="print one JSON value")
    return arguments


def show(result: dict[str, Any], as_json: bool) -> None:
    import torch

    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    result = result | {"hardware": f"{gpu}{len(os.sched_getaffinity(0))} {platform.machine()} cores"}
    if as_json:
        print(json.dumps(result))
    else:
        width = max(map(len, result)) + 2
        for name, value in result.items():
            print(
                name.ljust(width)
                + (f"{value:,.{2 if abs(value) > 1 else 4}f}" if isinstance(value, float) else str(value))
            )


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pipeline-benchmark-") as folder:
        yield Path(folder)


def seconds(work: Callable[[], object]) -> float:
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def command(*arguments: object, python: Sequence[object] = ("-m", "pipeline")) -> tuple[float, float]:
    """Seconds and peak resident gigabytes of a `pipeline` command."""
    import psutil

    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        line = [sys.executable, *map(str, python), *map(str, arguments)]
        process = psutil.Popen(line, stdout=output, stderr=output, cwd=ROOT)
        while process.poll() is None:
            peak = max(peak, memory(process.pid, "VmHWM"))
            time.sleep(0.02)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{line} ended with status {process.returncode}:\n{output.read()[-3000:]}")
    return time.perf_counter() - started, peak / 1e9


def memory(pid: int, kind: str = "VmRSS") -> int:
    """Bytes, as the kernel counts them. A child's rusage would include its parent's memory."""
    rows = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(row.split()[1]) for row in rows if row.startswith(kind))


def model(name: str) -> str:
    """The path of a model, which is made on first use. `_save_model` has the names."""
    from pipeline.utils.files import locked

    path = MODELS / (f"{name}.pth" if name == "sam-b" else name)
    MODELS.mkdir(exist_ok=True)
    with locked(MODELS / f"{name}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=MODELS) as folder:
                _save_model(name, Path(folder) / path.name)
                (Path(folder) / path.name).rename(path)
    return str(path)


def _save_model(name: str, path: Path) -> None:
    import torch

    from tests import tiny

    torch.manual_seed(0)
    if name == "clip-l14":
        import open_clip

        tiny.save_clip(path, open_clip.get_model_config("ViT-L-14-quickgelu"))
    elif name == "dinov2-s14":
        from transformers import Dinov2Config, Dinov2Model

        Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6)).save_pretrained(path)
        processor = {"crop_size": {"height": 224}, "size": {"shortest_edge": 256}}
        processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (path / "preprocessor_config.json").write_text(json.dumps(processor))
    elif name == "sam-b":
        from segment_anything import sam_model_registry

        torch.save(sam_model_registry["vit_b"]().state_dict(), path)
    else:
        from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

        DepthAnythingForDepthEstimation(DepthAnythingConfig()).save_pretrained(path)
        tiny.save_preprocessing(path)


def photos(folder: Path, count: int, size: tuple[int, int] = (512, 384)) -> Path:
    """A label table of JPEGs that all differ, at Food-101's size by default."""
    from PIL import Image

    from pipeline.data.named.demo import ATTRIBUTES, OBJECTS, draw

    generator, drawn = np.random.default_rng(0), []
    pairs = [(attribute, object_) for attribute in ATTRIBUTES for object_ in OBJECTS]
    for pair in pairs:
        pixels = np.asarray(draw(*pair, generator)[0].resize(size)) + generator.normal(0, 6, (*size[::-1], 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(out := io.BytesIO(), "JPEG", quality=85)
        drawn.append(out.getvalue())
    (folder / "images").mkdir(parents=True)
    lines = ["image,attribute,object"]
    for index in range(count):
        (folder / "images" / f"{index}.jpg").write_bytes(drawn[index % len(drawn)] + str(index).encode())
        lines.append(",".join([f"images/{index}.jpg", *pairs[index % len(pairs)]]))
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


def random_cache(root: Path, counts: Sequence[int], clip: str) -> None:
    """A cache of three views of `clip`, with `counts` train, val and test photos, and words of one or two tokens."""
    from open_clip.tokenizer import SimpleTokenizer

    from pipeline.config import VIEWS, build
    from pipeline.data.manifest import Label, Manifest
    from pipeline.encoders.backbones import find_backbone
    from pipeline.features.cache import Cache
    from pipeline.features.catalog import record
    from pipeline.features.dataset import CachedFeatures, Header
    from pipeline.features.shard import write_shard

    generator, (attribute_count, object_count, seen_count) = np.random.default_rng(0), SIZE
    tokens = [t[:-4] for t in SimpleTokenizer().encoder if t.endswith("</w>") and t[:-4].isalpha() and t.isascii()]
    words = [word if i % 5 else f"{word} {tokens[9000 + i]}" for i, word in enumerate(tokens[2000:3100])]
    attributes, objects = words[:attribute_count], words[attribute_count : attribute_count + object_count]
    covering = [Label(attributes[i % attribute_count], object_) for i, object_ in enumerate(objects)]
    drawn = zip(
        generator.choice(attributes, 3 * seen_count).tolist(), generator.choice(objects, 3 * seen_count).tolist()
    )
    known = list(dict.fromkeys([*covering, *(Label(*pair) for pair in drawn)]))[
        : max(object_count, seen_count * 4 // 3)
    ]
    listed = {"train": known[:seen_count], "real": known[seen_count:]}
    mixed = [pair for both in zip(known[:seen_count], known[seen_count:]) for pair in both][: max(20, seen_count // 2)]
    splits = [split for split, count in zip(("train", "val", "test"), counts) for _ in range(count)]
    pairs = [known[i % seen_count] if split == "train" else mixed[i % len(mixed)] for i, split in enumerate(splits)]
    keys = [f"{index:032x}" for index in range(len(splits))]

    cache, shelves = Cache(root), {f"tokens-{view}": f"tokens-{view}-random" for view in VIEWS}
    backbone = find_backbone(clip)
    rows = generator.standard_normal((256, 1 + backbone.grid**2, backbone.width), np.float32).astype(np.float16)

    def write(shelf: str, start: int) -> None:
        part = keys[start : start + len(rows)]
        write_shard(cache.shard_set(shelf).folder, part, {"tokens": rows[: len(part)], "pooled": rows[: len(part), 0]})

    with cache.writing(), ThreadPoolExecutor(4) as pool:
        for shelf in shelves.values():
            cache.shard_set(shelf).create({"stage": shelf})
        list(pool.map(write, *zip(*((s, start) for s in shelves.values() for start in range(0, len(keys), len(rows))))))
        config = build({"dataset": "random", "backbone": clip})
        manifest = Manifest("random", keys, pairs, splits, listed=listed)
        header = Header(written=0, settings=config, photos=len(keys), shelves=shelves, precision="float16")
        record(cache, CachedFeatures(header, backbone, {}, manifest, dict.fromkeys(shelves, keys), [], keys))
