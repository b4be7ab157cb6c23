"""The one training loop: seeded, resumable, and keeping the epoch that validates best."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pipeline.config import Schedule
from pipeline.errors import PipelineError
from pipeline.evaluation.metrics import Metrics
from pipeline.methods.base import Method
from pipeline.training.features import Features
from pipeline.training.step import Stepper
from pipeline.training.tensors import load_tensors, save_tensors

log = logging.getLogger(__name__)

SAVE_EVERY = 20.0
GRAPH_FROM = 50
"""Steps from which capturing a CUDA graph repays its start-up."""


@dataclass
class Progress:
    epoch: int = 0
    """Epochs finished."""
    step: int = 0
    """Steps finished in the next one."""
    best_epoch: int = 0
    best: Metrics = field(default_factory=dict)
    """How that epoch validated."""
    history: list[dict[str, Any]] = field(default_factory=list)


def merit(metrics: Metrics) -> float:
    """Validation AUC; for a split that lacks seen or unseen photos, the accuracy that it has."""
    return next((value for name in ("auc", "unseen", "seen") if (value := metrics.get(name)) is not None), 0.0)


def plan_epoch(method: Method, labels: np.ndarray, size: int, seed: int, epoch: int) -> list[np.ndarray]:
    """An epoch's batches, from the seed alone, so that a resumed run meets the same ones."""
    generator = np.random.default_rng([seed, epoch])
    batches = np.split(generator.permutation(len(labels)), range(size, len(labels), size))
    partners = method.partners(labels, generator)
    return batches if partners is None else [np.concatenate([rows, partners[rows]]) for rows in batches]


def fit(
    method: Method,
    features: Features,
    labels: np.ndarray,
    schedule: Schedule,
    seed: int,
    validate: Callable[[], Metrics] | None,
    checkpoint: Path,
) -> Progress:
    """Train, and leave `method` with its best weights. The untrained ones compete too, as epoch 0."""
    hardware, steps = method.context.hardware, math.ceil(len(labels) / schedule.batch_size)
    when = method.context.config.compute.compile
    stepper = Stepper(method, schedule, when == "always" or (when == "auto" and steps * schedule.epochs >= GRAPH_FROM))
    progress, best, saved_at = Progress(), dict[str, Tensor](), time.monotonic()

    def save() -> None:
        nonlocal saved_at
        save_tensors(checkpoint, stepper.state() | {f"best/{name}": w for name, w in best.items()}, asdict(progress))
        saved_at = time.monotonic()

    def review(loss: float | None, seconds: float) -> None:
        due = progress.epoch % schedule.validate_every == 0 or progress.epoch == schedule.epochs
        metrics = validate() if validate and due else {}
        progress.history.append({"epoch": progress.epoch, "loss": loss, "seconds": seconds, **metrics})
        if not validate or (metrics and merit(metrics) >= merit(progress.best)):
            progress.best_epoch, progress.best = progress.epoch, metrics
            best.update((name, parameter.detach().clone()) for name, parameter in stepper.parameters.items())

    if checkpoint.exists():
        state, notes = load_tensors(checkpoint)
        stepper.restore(state)
        progress = Progress(**notes)
        best.update((name, state[f"best/{name}"]) for name in stepper.parameters)
        log.info("Resuming after epoch %d, step %d", progress.epoch, progress.step)
    else:
        review(None, 0)

    with tqdm(
        total=steps * schedule.epochs, initial=steps * progress.epoch + progress.step, unit=" steps", mininterval=1
    ) as bar:
        while progress.epoch < schedule.epochs:
            started = time.monotonic()
            decays = progress.epoch // schedule.decay_every if schedule.decay_every else 0
            stepper.rate.fill_(schedule.lr * schedule.decay**decays)
            batches = plan_epoch(method, labels, schedule.batch_size, seed, progress.epoch)
            usual, batches = len(batches[0]), batches[progress.step :]
            truths = hardware.put(torch.from_numpy(labels[np.concatenate(batches)])).split([len(b) for b in batches])
            method.train()
            for inputs, truth in zip(features.batches(batches), truths):
                stepper(inputs, truth, full=len(truth) == usual)
                progress.step += 1
                bar.update()
                if progress.step < steps and time.monotonic() - saved_at > SAVE_EVERY:
                    save()
            if not math.isfinite(loss := stepper.total.item() / steps):
                raise PipelineError(f"The loss is not finite in epoch {progress.epoch + 1}. Lower the stage's lr.")
            stepper.total.zero_()
            progress.epoch, progress.step = progress.epoch + 1, 0
            review(loss, time.monotonic() - started)
            bar.set_postfix_str(
                f"loss {loss:.3f}, best validation {merit(progress.best):.1f} in epoch {progress.best_epoch}",
                refresh=False,
            )
            if progress.epoch == 1 or time.monotonic() - saved_at > SAVE_EVERY / 4:
                save()
    for name, parameter in stepper.parameters.items():
        parameter.data.copy_(best[name])
    return progress
