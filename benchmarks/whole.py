"""Whole commands as a user waits for them, with real weights, beside an earlier checkout or a plain script."""

import csv
import json
import sys
from pathlib import Path

import support

MODEL = "google/siglip-base-patch16-224"


def plain_script(table: str, dtype: str, out: str) -> None:
    """What one would write without this package: a transformers loop, then scikit-learn's logistic regression."""
    import torch
    from PIL import Image
    from sklearn.linear_model import LogisticRegression
    from transformers import AutoImageProcessor, SiglipVisionModel

    rows = list(csv.DictReader(Path(table).read_text().splitlines()))
    model, processor = (
        SiglipVisionModel.from_pretrained(MODEL, dtype=getattr(torch, dtype)),
        AutoImageProcessor.from_pretrained(MODEL),
    )
    parts = []
    with torch.inference_mode():
        for start in range(0, len(rows), 8):
            pictures = [Image.open(row["image"]).convert("RGB") for row in rows[start : start + 8]]
            parts.append(model(processor(pictures, return_tensors="pt").pixel_values.to(model.dtype)).pooler_output)
    vectors = torch.nn.functional.normalize(torch.cat(parts).float()).numpy()
    fitted = LogisticRegression(C=10, max_iter=300).fit(vectors, [row["label"] for row in rows])
    Path(out).write_text(json.dumps(fitted.coef_.tolist()))


def training(options, folder: Path) -> dict[str, float]:
    """Each checkout starts from no runs, so `fusion` includes `prompts` and encoding the texts."""
    result, flags = {}, [word for setting in options.set for word in ("--set", setting)]
    for name, source in options.sources.items():
        for stage in options.stages:
            where = ["--cache", options.cache, "--runs", options.runs / name if options.runs else folder / name]
            result[f"train {stage}, {name}, s"] = support.command(
                "train", "--stage", stage, *flags, *where, source=source
            )[0]
            for world in options.worlds:
                out = folder / f"{name}-{stage}-{world}.json"
                support.command("evaluate", "--world", world, "--out", out, *where, source=source)
                result[f"train {stage}, {name}, {world} AUC"] = json.loads(out.read_text())["auc"]
    return result


def write_table(path: Path, *rows: tuple[object, ...]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def from_photos(options, folder: Path) -> dict[str, float]:
    import torch

    photos = sorted(path.absolute() for path in options.photos.rglob("*.jpg"))[: options.count]
    table = write_table(folder / "menu.csv", ("image", "label"), *((path, path.parent.name) for path in photos))
    few = ((path, "ab"[i % 2], "xy"[i // 2 % 2]) for i, path in enumerate(photos if options.views else photos[:8]))
    pairs = write_table(folder / "pairs.csv", ("image", "attribute", "object"), *few)
    result = {"photos": len(photos)}

    def precompute(name: str, dataset: Path, *flags: object, source: Path = support.ROOT) -> Path:
        line = ["--dataset", dataset, "--backbone", "siglip-b16", *flags, "--cache", folder / name]
        result[f"precompute, {name}, s"] = support.command("precompute", *line, source=source)[0]
        return folder / name

    if options.views:
        depth = support.model("depth-small") if options.views == "random" else options.views
        flags = ["--set", f"depth.model={depth}", "--set", "tokens.grid=4"]
        for name, source in options.sources.items():
            precompute(f"three views, {name}", pairs, *flags, source=source)
        # The first use of int8 on a machine converts the models, and later ones do not.
        for name in ("three views, int8, first", "three views, int8"):
            precompute(name, pairs, *flags, "--set", "precision=int8")
        return result
    for dtype in ("float32", "bfloat16")[: 1 + torch.cpu._is_avx512_bf16_supported()]:
        line = ["--plain", table, dtype, folder / "fitted.json"]
        result[f"plain script, {dtype}, s"] = support.command(*line, python=[__file__])[0]
    cache = precompute("int8", table, "--views", "original", "--set", "precision=int8")
    result["train best, s"] = support.command("train", "--stage", "best", "--cache", cache, "--runs", folder / "runs")[
        0
    ]
    for name, source in options.sources.items():
        cache = precompute(f"8 photos, {name}", pairs, "--views", "original", source=source)
        runs = folder / f"runs-{name}"
        support.command("train", "--stage", "closed-form", "--cache", cache, "--runs", runs, source=source)
        result[f"predict, {name}, s"] = min(
            support.command("predict", photos[0], "--runs", runs, source=source)[0] for _ in range(2)
        )
    return result


def main() -> None:
    if sys.argv[1:2] == ["--plain"]:
        return plain_script(*sys.argv[2:])
    parser, absolute = support.parser(__doc__), lambda path: Path(path).absolute()
    parser.add_argument("--earlier", type=absolute, help="a checkout of an earlier release, to time as well")
    parser.add_argument("--cache", type=absolute, help="time training from this cache")
    parser.add_argument("--runs", type=absolute, help="keep the runs here")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--stages", nargs="+", default=["fusion", "debias", "hdaoe"])
    parser.add_argument("--worlds", nargs="*", default=["closed"])
    parser.add_argument("--photos", type=absolute, help="time precompute and predict on this folder of <dish>/*.jpg")
    parser.add_argument("--count", type=int, default=480)
    parser.add_argument(
        "--views",
        metavar="DEPTH_MODEL",
        help="with --photos, time three views; `random` is the default model with random weights",
    )
    options = parser.parse_args()
    options.sources = {"now": support.ROOT} | ({"earlier": options.earlier} if options.earlier else {})
    with support.scratch() as folder:
        return support.show((from_photos if options.photos else training)(options, folder), options.json)


if __name__ == "__main__":
    main()
