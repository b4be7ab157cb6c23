"""The open world at ViT-L/14's size: exact scoring speed, or the peak memory of training and evaluating."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import support
import torch

from pipeline import api
from pipeline.features.cache import Cache
from pipeline.model.last import last_run
from pipeline.model.run import Run
from pipeline.scoring.candidates import evaluation_set
from pipeline.workflows.evaluator import Evaluator, Protocol


def step(folder: Path, stage: str, name: str, shortlist: int | None) -> dict[str, float]:
    """One process does one step, so that its peak memory is that step's."""
    if name == "train":
        # Features stay in the shards: holding them on the GPU is a convenience for when there is room.
        settings = {f"{stage}.epochs": 1, "compute.resident_gb": 0}
        result = {
            "seconds": support.seconds(
                lambda: api.train(stage, cache=folder / "cache", runs=folder / "runs", settings=settings)
            )
        }
    else:
        evaluator = Evaluator(
            Run.open(last_run(folder / "runs", stage)),
            Cache(folder / "cache"),
            Protocol(world="open", shortlist=shortlist),
        )
        photos = evaluation_set(evaluator.manifest, "open", "test")
        encoding = support.seconds(lambda: evaluator.scorer(photos))
        rate = len(photos.rows) / support.seconds(lambda: evaluator.top_candidates("test"))
        result = {"pairs": len(photos.labels), "seconds to encode the pairs": encoding, "images per second": rate}
    result["peak host GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return result | ({"peak GPU GB": torch.cuda.max_memory_reserved() / 1e9} if torch.cuda.is_available() else {})


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--size", choices=support.SIZES, default="mit-states")
    parser.add_argument("--stages", nargs="+", choices=["joint", "hdaoe"], default=["joint"])
    parser.add_argument("--photos", type=int, nargs=3, default=[640, 256, 2048], metavar=("TRAIN", "VAL", "TEST"))
    parser.add_argument("--grid", type=int, default=16)
    parser.add_argument("--shortlist", type=int, default=0, help="0 is exact")
    parser.add_argument("--shallow", action="store_true", help="one text block, so that a CPU encodes all the pairs")
    parser.add_argument("--train-only", action="store_true")
    parser.add_argument("--step", nargs=3, help="used by this script, to run one step in a process of its own")
    options = parser.parse_args()
    if options.step:
        print(json.dumps(step(Path(options.step[0]), *options.step[1:], options.shortlist)))
        return
    result = {
        "size": options.size,
        "photos": options.photos,
        "shortlist": options.shortlist,
        "shallow": options.shallow,
    }
    with support.scratch() as folder:
        clip = "clip-shallow" if options.shallow else "clip-l14"
        support.random_cache(folder / "cache", options.size, options.photos, support.model(clip), options.grid)
        for stage in options.stages:
            for name in ("train",) if options.train_only else ("train", "evaluate"):
                line = [sys.executable, __file__, f"--shortlist={options.shortlist}", "--step", folder, stage, name]
                figures = json.loads(subprocess.check_output(line))
                result |= {f"{stage} {name}: {key}": value for key, value in figures.items()}
    support.show(result, options.json)


if __name__ == "__main__":
    main()
