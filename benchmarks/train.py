"""Training images per second at ViT-L/14's size: from the cache, and with three encoder passes in every step."""

import time
from pathlib import Path

import support
import torch

from pipeline.config import VIEWS
from pipeline.frozen.backbones import load_image_encoder
from pipeline.methods.stages import STAGES
from pipeline.store.cache import Cache
from pipeline.training.features import as_inputs, memory_budget
from pipeline.training.loop import fit
from pipeline.training.step import WARM_UP, Stepper
from pipeline.training.train import Trainer


def measure(folder: Path, stage: str, batch: int, resident_gb: float | None, uncached: bool) -> dict[str, float]:
    settings = {f"{stage}.epochs": 3, f"{stage}.batch_size": batch, "compute.resident_gb": resident_gb}
    trainer = Trainer(Cache(folder / "cache"), folder / "runs", settings)
    hardware, schedule = trainer.hardware, getattr(trainer.config, stage)
    method = STAGES[stage].build(trainer.context).to(hardware.device)
    method.prepare()
    features, count = trainer.features(method, trainer.rows), len(trainer.rows)
    started = time.perf_counter()
    features.hold(memory_budget(hardware, resident_gb))
    loading = time.perf_counter() - started
    checkpoint = folder / f"checkpoint-{time.time_ns()}"
    _, first, *later = (
        e["seconds"] for e in fit(method, features, trainer.labels, schedule, 0, None, checkpoint).history
    )
    result = {"cached": count * len(later) / sum(later), "cached, first epoch with start-up": count / (loading + first)}
    if hardware.gpu:
        result["peak GPU memory, GB"] = torch.cuda.max_memory_reserved() / 1e9
    if not uncached:
        return result

    encoder, stepper = hardware.freeze(load_image_encoder(trainer.entry.backbone)), Stepper(method, schedule, True)
    pixels = torch.randint(256, (batch, 224, 224, 3), dtype=torch.uint8, device=hardware.device)
    labels = torch.from_numpy(trainer.labels[:batch]).to(hardware.device)

    def steps(number: int) -> None:
        for _ in range(number):
            with hardware.inference():
                stored = {(f"tokens-{view}", "tokens"): encoder(pixels)[0] for view in VIEWS}
            stored["tokens-original", "pooled"] = stored["tokens-original", "tokens"][:, 0]
            stepper(as_inputs(stored, method.reads, hardware), labels, full=True)

    warm, timed = (WARM_UP + 1, 10) if hardware.gpu else (0, 1)
    steps(warm)
    result["uncached"] = batch * timed / support.seconds(lambda: steps(timed))
    return result | {"ratio": result["cached"] / result["uncached"]}


def main() -> None:
    gpu = torch.cuda.is_available()
    parser = support.parser(__doc__)
    parser.add_argument("--stage", choices=["fusion", "joint"], default="fusion")
    parser.add_argument("--size", choices=support.SIZES, default="food")
    parser.add_argument("--photos", type=int, default=12_800 if gpu else 32)
    parser.add_argument("--batch", type=int, default=64 if gpu else 8)
    parser.add_argument("--cap", type=float, help="gigabytes of GPU memory; every batch is then read from the shards")
    options = parser.parse_args()
    if options.cap:
        torch.cuda.set_per_process_memory_fraction(options.cap * 1e9 / torch.cuda.mem_get_info()[1])
    with support.scratch() as folder:
        support.random_cache(folder / "cache", options.size, [options.photos])
        result = measure(folder, options.stage, options.batch, 0 if options.cap else None, uncached=not options.cap)
    support.show({key: value for key, value in vars(options).items() if key != "json"} | result, options.json)


if __name__ == "__main__":
    main()
