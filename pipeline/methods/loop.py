"""Epochs of gradient descent over the cache: seeded, resumable, and keeping the epoch that validates best."""

import json
import logging
import math
import time
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor
from tqdm import tqdm

from pipeline.config import Schedule
from pipeline.features.source import memory_budget
from pipeline.methods.base import Examples, Fit, Loss, Method, Partners, TrainingData
from pipeline.methods.parts import tensor_bytes
from pipeline.methods.scorer import Scorer
from pipeline.methods.steps import Stepper
from pipeline.scoring.candidates import EvaluationSet
from pipeline.scoring.metrics import Metrics, auc_or_accuracy, measure
from pipeline.utils.checksums import DIGEST_BYTES, has_right_digest, with_digest
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import json_bytes, write_bytes, write_json

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoint*.safetensors"
SAVE_EVERY = 20.0
LEAST_PATIENCE = 40
"""Steps. On a small dataset a few epochs are too few steps to say that learning has stopped."""


@dataclass
class Progress:
    epoch: int = 0
    """Epochs finished."""
    step: int = 0
    """Steps finished in the next one."""
    best_epoch: int = 0
    best: Metrics = field(default_factory=dict)
    """How that epoch validated."""
    history: list[dict[str, float | None]] = field(default_factory=list)


def plan_epoch(truth: np.ndarray, size: int, seed: int, epoch: int, partners: Partners | None) -> list[np.ndarray]:
    """An epoch's batches, from the seed alone, so that a resumed run meets the same ones."""
    generator = np.random.default_rng([seed, epoch])
    batches = np.split(generator.permutation(len(truth)), range(size, len(truth), size))
    if not partners:
        return batches
    drawn = partners(truth, generator)
    return [np.concatenate([rows, drawn[rows]]) for rows in batches]


def descend(
    method: Method,
    loss: Loss,
    data: TrainingData,
    schedule: Schedule,
    partners: Partners | None = None,
    shortlist: int | None = None,
    attempt: str = "",
) -> Fit:
    """Train the parameters that require a gradient, and leave `method` with those of its best epoch.

    The untrained ones compete too, as epoch 0. Validation refines only a `shortlist` of the classes. A method that
    descends more than once names each `attempt`, which then has its own checkpoint.
    """
    context, source = method.context, data.train.source
    Scorer(method, context.vocabulary.seen[:5]).check_shape(source)
    spare = source.hold(method.reads, memory_budget(context.hardware, context.config.compute.resident_gb))
    if data.val:
        data.val.source.hold(method.reads, spare)
    truth, seed = data.train.truth(context.vocabulary.seen), method.seed(context.config) or 0
    checkpoint = data.checkpoints and data.checkpoints / CHECKPOINTS.replace("*", f"{context.place or ''}{attempt}")
    hardware, steps = context.hardware, math.ceil(len(truth) / schedule.batch_size)
    stepper = Stepper(method, loss, schedule, steps)
    progress, best, saved_at = Progress(), dict[str, Tensor](), time.monotonic()

    def save() -> None:
        nonlocal saved_at
        if checkpoint:
            state = stepper.state() | {f"best/{name}": weights for name, weights in best.items()}
            write_bytes(checkpoint, with_digest(json_bytes(asdict(progress), None) + tensor_bytes(state)))
        saved_at = time.monotonic()

    @stepper.averaged()
    def review(mean_loss: float | None, seconds: float) -> None:
        due = progress.epoch % schedule.validate_every == 0 or progress.epoch == schedule.epochs
        metrics = validate(method, data.val, shortlist) if data.val and due else {}
        progress.history.append({"epoch": progress.epoch, "loss": mean_loss, "seconds": seconds, **metrics})
        if not data.val or (metrics and auc_or_accuracy(metrics) >= auc_or_accuracy(progress.best)):
            progress.best_epoch, progress.best = progress.epoch, metrics
            best.update((name, parameter.detach().clone()) for name, parameter in stepper.parameters.items())
        if data.checkpoints:
            _write_history(data.checkpoints, f"{context.place or ''}{attempt}", progress.history)

    def stalled() -> bool:
        """Whether `patience` validations, spanning enough steps to tell, have passed without a better one."""
        since = progress.epoch - progress.best_epoch
        return since >= (schedule.patience or math.inf) * schedule.validate_every and since * steps >= LEAST_PATIENCE

    if resumed := _resume(checkpoint):
        state, progress = resumed
        stepper.restore(state)
        best.update((name, state[f"best/{name}"]) for name in stepper.parameters)
    else:
        review(None, 0)

    done = steps * progress.epoch + progress.step
    with tqdm(total=steps * schedule.epochs, initial=done, unit=" steps", mininterval=1) as bar:
        while progress.epoch < schedule.epochs and not stalled():
            started = time.monotonic()
            decays = progress.epoch // schedule.decay_every if schedule.decay_every else 0
            stepper.optimizer.rate.fill_(schedule.lr * schedule.decay**decays)
            batches = plan_epoch(truth, schedule.batch_size, seed, progress.epoch, partners)
            usual, batches = len(batches[0]), batches[progress.step :]
            truths = hardware.put(torch.from_numpy(truth[np.concatenate(batches)])).split([len(b) for b in batches])
            method.train()
            for features, right in zip(source.batches(method.reads, batches), truths):
                stepper(features, right, full=len(right) == usual)
                progress.step += 1
                bar.update()
                if progress.step < steps and time.monotonic() - saved_at > SAVE_EVERY:
                    save()
            if not math.isfinite(mean := stepper.total.item() / steps):
                raise PipelineError(f"The loss is not finite in epoch {progress.epoch + 1}. Lower the stage's lr.")
            stepper.total.zero_()
            progress.epoch, progress.step = progress.epoch + 1, 0
            review(mean, time.monotonic() - started)
            bar.set_postfix_str(f"loss {mean:.3f}{_validation_note(progress)}", refresh=False)
            if progress.epoch == 1 or time.monotonic() - saved_at > SAVE_EVERY / 4:
                save()
    stepper.put(best)
    return Fit(progress.history, progress.best_epoch)


def _validation_note(progress: Progress) -> str:
    if not (validated := [epoch for epoch in progress.history if "auc" in epoch]):
        return ""
    latest, best = auc_or_accuracy(validated[-1]), auc_or_accuracy(progress.best)
    return f", validation {latest:.1f}, best {best:.1f} in epoch {progress.best_epoch}"


def _write_history(folder: Path, attempt: str, history: list[dict[str, float | None]]) -> None:
    """So that a run can be watched while it trains."""
    write_json(folder / "history.json", history)
    if find_spec("tensorboard"):
        from torch.utils.tensorboard import SummaryWriter

        epoch = history[-1]
        with SummaryWriter(folder / "events" / attempt, purge_step=int(epoch["epoch"] or 0)) as writer:
            for name, value in epoch.items():
                if name != "epoch" and value is not None:
                    writer.add_scalar(name if name in ("loss", "seconds") else f"val/{name}", value, epoch["epoch"])


def validate(method: Method, val: Examples, shortlist: int | None) -> Metrics:
    """In the closed world."""
    manifest = val.source.dataset.manifest
    photos = EvaluationSet.of(manifest, val.source.rows, manifest.labels_in("train", "val"))
    (candidates,) = Scorer(method, photos.labels).top_candidates(
        val.source, photos.truth, photos.seen, shortlist=shortlist
    )
    return measure(candidates, photos.words)


def _resume(checkpoint: Path | None) -> tuple[dict[str, Tensor], Progress] | None:
    if not (checkpoint and checkpoint.exists()):
        return None
    if not has_right_digest(content := checkpoint.read_bytes()):
        log.warning("%s is damaged, so training starts from the beginning", checkpoint)
        return None
    notes, tensors = content[:-DIGEST_BYTES].split(b"\n", 1)
    state, progress = load(tensors), Progress(**json.loads(notes))
    log.info("Resuming after epoch %d, step %d", progress.epoch, progress.step)
    return state, progress
