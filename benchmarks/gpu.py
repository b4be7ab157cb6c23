"""Whole commands on a GPU, with the real architectures and random weights, so that nothing is downloaded."""

import support
import whole

STAGES = ["fusion", "debias", "joint", "hdaoe", "best"]
NO_EARLY_STOP = [f"{stage}.patience=null" for stage in ("prompts", "fusion", "debias", "hdaoe")]
"""Random tokens validate at chance."""


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--photos", type=int, default=20_000, help="for CLIP alone. A fifth get all three views")
    parser.add_argument("--training", type=int, default=8000, help="photos to train on, with all tokens of three views")
    parser.add_argument("--stages", nargs="+", default=STAGES)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="other models, for instance")
    options, result = parser.parse_args(), {}
    models = {
        "backbone": "clip-l14",
        "masks.model": "sam-b",
        "masks.scorer": "dinov2-s14",
        "depth.model": "depth-small",
    }
    given = dict(each.split("=", 1) for each in options.set)
    settings = {key: given.get(key) or support.model(name) for key, name in models.items()} | given
    assignments = [f"{key}={value}" for key, value in settings.items()]
    with support.scratch() as folder:
        photos = sorted(support.photos(folder, options.photos).parent.glob("images/*"))
        for job, count in (("clip", options.photos), ("views", options.photos // 5)):
            (place := folder / job).mkdir()
            figures = whole.race(job, photos[:count], assignments, place, warm=False)
            result |= {f"precompute, {job}: {name}": value for name, value in figures.items()}
    with support.scratch() as folder:
        counts = [options.training, max(32, options.training // 10)]
        support.random_cache(folder / "cache", counts, settings["backbone"])
        figures = whole.train(options.stages, folder / "cache", NO_EARLY_STOP, folder / "runs")
        result |= {"train: photos": options.training} | {f"train, {name}": value for name, value in figures.items()}
    support.show(result, options.json)


if __name__ == "__main__":
    main()
