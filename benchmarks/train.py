"""Training images per second at ViT-L/14's size, from the start of the command to its end."""

import json

import support
import torch

CAPPED = (
    "import sys, torch; from pipeline.cli import main; "
    "torch.cuda.set_per_process_memory_fraction(float(sys.argv.pop(1)) * 1e9 / torch.cuda.mem_get_info()[1]); main()"
)


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = support.parser(__doc__)
    parser.add_argument("--size", choices=support.SIZES, default="food")
    parser.add_argument("--photos", type=int, default=20_000 if gpu else 64)
    parser.add_argument("--epochs", type=int, default=10 if gpu else 2)
    parser.add_argument("--cap", type=float, default=24, help="on a GPU, also run within these GB, from the shards")
    options = parser.parse_args()
    result = {"size": options.size, "photos": options.photos, "epochs": options.epochs}
    ways = {"joint": {}} | ({f"within {options.cap:g} GB": {"python": ["-c", CAPPED, options.cap]}} if gpu else {})
    with support.scratch() as folder:
        support.random_cache(folder / "cache", options.size, [options.photos, max(32, options.photos // 40)])
        for name, how in ways.items():
            line = ["train", "--stage", "joint", "--cache", folder / "cache", "--runs", folder / name]
            line += ["--set", f"joint.epochs={options.epochs}", *(["--set", "compute.resident_gb=0"] if how else [])]
            seconds, _ = support.command(*line, **how)
            _, first, *later = (
                each["seconds"] for each in json.loads(next((folder / name).glob("*/*/history.json")).read_text())
            )
            result |= {
                f"{name}: seconds": seconds,
                f"{name}: images/s, whole command": options.photos * options.epochs / seconds,
                f"{name}: images/s, first epoch": options.photos / first,
                f"{name}: images/s, later epochs": options.photos * len(later) / sum(later),
            }
    support.show(result, options.json)


if __name__ == "__main__":
    main()
