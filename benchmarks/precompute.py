"""Photos per second from JPEG to shard, against the same models on tensors that are ready."""

import shutil
from pathlib import Path
from typing import Any

import support
import torch

from pipeline.config import build
from pipeline.encoders.backbones import find_backbone
from pipeline.features.cache import Cache
from pipeline.features.graph import Batch, File, Models, Photo, Reader, default_batch_size, prepare, upstream
from pipeline.features.plan import make_plan
from pipeline.features.precompute import precompute
from pipeline.utils.hardware import Hardware

STAGES = ("tokens-original", "masks", "depth", "all")


def bare(settings: dict[str, Any], names: list[str], photo: Path) -> dict[str, float]:
    """The rate of the stages' models alone, and how far the fast tokens are from plain fp32 ones."""
    config, hardware = build(settings), Hardware.find()
    stages = [
        s for name, s in make_plan(config, find_backbone(config.backbone), "auto").items() if name in names or not names
    ]
    sources = [stage for stage in upstream(stages).values() if isinstance(stage, Reader)]
    prepared, size = prepare(Photo(File(str(photo))), sources), default_batch_size(hardware, [])
    assert isinstance(prepared, dict)
    models = Models(hardware, compiled=config.compute.compile == "always")
    ready = Batch(models, stages, [prepared] * size)
    inputs = {source.id: ready[source] for source in sources}

    def batches(count: int) -> Batch:
        for _ in range(count):
            batch = Batch(models, stages, [])
            batch._arrays = dict(inputs)
            for stage in stages:
                batch[stage]
        return batch

    fast, count = batches(3 if hardware.gpu else 1), 10 if hardware.gpu else 2
    result = {"bare": size * count / support.seconds(lambda: batches(count))}
    if names == ["tokens-original"]:
        plain = Batch(Models(Hardware.find(precision="float32")), stages, [prepared])[stages[0]]["tokens"].float()
        result["least cosine to fp32"] = (
            torch.cosine_similarity(fast[stages[0]]["tokens"][:1].float(), plain, -1).min().item()
        )
    return result


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = support.parser(__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES if gpu else STAGES[:3])
    parser.add_argument("--photos", type=int, default=16_384 if gpu else 24)
    parser.add_argument("--compile", choices=["always", "never"], default="always" if gpu else "never")
    options = parser.parse_args()
    result: dict[str, Any] = {"photos": options.photos, "compile": options.compile}
    with support.scratch() as folder:
        settings = {
            "dataset": str(support.photos(folder, options.photos)),
            "backbone": support.model("clip-l14"),
            "masks": {"model": support.model("sam-b"), "scorer": support.model("siglip-b16")},
            "depth.model": support.model("depth-small"),
            "compute": {"compile": options.compile, "shard_size": None if gpu else 4},
        }
        for stage in options.stages:
            names = [] if stage == "all" else [stage]
            whole = support.seconds(lambda names=names: precompute(settings, folder / "cache", names))
            written = sorted(
                (p.stat().st_mtime, len(keys)) for p, keys in Cache(folder / "cache").shard_sets()[-1].contents.items()
            )
            # The first shards wait for the models to load, and then arrive in a bunch.
            (start, _), *rest = written[len(written) // 4 :]
            figures = {
                "with loading": options.photos / whole,
                "steady": sum(n for _, n in rest) / (rest[-1][0] - start),
            }
            shutil.rmtree(folder / "cache")
            figures |= bare(settings, names, folder / "images" / "0.jpg")
            figures["steady / bare"] = figures["steady"] / figures["bare"]
            result |= {f"{stage}: {name}": value for name, value in figures.items()}
    support.show(result, options.json)


if __name__ == "__main__":
    main()
