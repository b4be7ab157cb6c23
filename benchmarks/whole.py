"""Whole commands as a user waits for them, with real weights, each beside a script from `peers.py`.

A machine's first use of int8 converts the models. A command on two photos comes first and pays for that. A second
one shows what any command costs outside the encoder.
"""

from pathlib import Path

import support
import torch

from pipeline.data.readers.sheet import as_csv
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.source import FeatureSpec, ShardSource
from pipeline.utils.hardware import Hardware

JOBS = {
    "clip": ("precompute", "--views", "original"),
    "views": ("precompute",),
    "learn": ("precompute", "--backbone", "siglip-b16", "--views", "original"),
}


def as_flags(settings: list[str]) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def race(job: str, photos: list[Path], settings: list[str], folder: Path, warm: bool = True) -> dict[str, object]:
    def table(name: str, paths: list[Path]) -> Path:
        (path := folder / f"{name}.csv").write_text(as_csv([("image", "label"), *((p, p.parent.name) for p in paths)]))
        return path

    flags, every = as_flags(settings), table("all", photos)
    result: dict[str, object] = {"photos": len(photos)}
    for name in ("two photos, the first time", "two photos") if warm else ():
        two = ["--dataset", table("two", photos[:2]), "--cache", folder / name]
        result[f"{name}, s"], result[f"{name}, GB"] = support.command(*JOBS[job], *flags, *two)
    line = (
        ["learn", every, "--out", folder / "model", "--runs", folder / "runs"]
        if job == "learn"
        else [*JOBS[job], "--dataset", every]
    )
    ours = support.command(*line, *flags, "--cache", folder / "cache")[0]
    theirs = support.command(job, every, folder / "peer.pt", *settings, python=[Path(__file__).with_name("peers.py")])[
        0
    ]
    result |= {"ours, s": ours, "the peer, s": theirs, "times as fast": theirs / ours}
    if job == "clip":
        source = ShardSource(
            cache := Cache(folder / "cache"), find_dataset(cache, {})[0], range(len(photos)), Hardware.find("cpu")
        )
        cosines = torch.cosine_similarity(source.read(FeatureSpec(0)), torch.load(folder / "peer.pt"))
        result["cosine to open_clip's vectors: mean, least"] = f"{cosines.mean():.4f}, {cosines.min():.4f}"
    return result


def train(stages: list[str], cache: Path, settings: list[str], runs: Path) -> dict[str, object]:
    flags, result = as_flags(settings), {}
    for stage in stages:
        measured = support.command("train", "--stage", stage, *flags, "--cache", cache, "--runs", runs)
        result[f"{stage}, s"], result[f"{stage}, GB"] = measured
    return result


def train_on_all_tokens(settings: list[str], folder: Path) -> dict[str, object]:
    """Random tokens of three views, for as many photos as recipes90. They validate at chance, so patience is off."""
    support.random_cache(folder / "cache", [916, 544], support.model("clip-l14"))
    settings = ["prompts.patience=null", "fusion.patience=null", "debias.patience=null", *settings]
    return train(["fusion", "debias"], folder / "cache", settings, folder / "runs")


def main() -> None:
    parser, absolute = support.parser(__doc__), lambda path: Path(path).absolute()
    parser.add_argument("job", choices=[*JOBS, "train", "tokens"])
    parser.add_argument("folder", type=absolute, nargs="?", help="photos as <dish>/*.jpg; for `train`, a cache")
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--stages", nargs="+", default=["fusion", "debias", "hdaoe", "best"], help="in turn, from no runs"
    )
    options = parser.parse_args()
    if options.job != "tokens" and not options.folder:
        parser.error(f"{options.job} needs a folder")
    with support.scratch() as folder:
        if options.job == "tokens":
            result = train_on_all_tokens(options.set, folder)
        elif options.job == "train":
            result = train(options.stages, options.folder, options.set, folder)
        else:
            result = race(options.job, sorted(options.folder.rglob("*.jpg"))[: options.count], options.set, folder)
    support.show(result, options.json)


if __name__ == "__main__":
    main()
