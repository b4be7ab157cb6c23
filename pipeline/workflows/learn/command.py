"""`pipeline learn` and `pipeline rollback`. A night on which nothing has changed imports no torch."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline.config import build, merge
from pipeline.data.checks import summary_lines
from pipeline.data.corrections import recorded
from pipeline.data.datasets import with_absolute_paths
from pipeline.data.readers.layout import LABEL_FILES
from pipeline.features.cache import Cache
from pipeline.model.last import KEPT, LEARNED, note_last
from pipeline.serving.exported import DESCRIPTION, GRAPH, Description
from pipeline.utils.digests import digest_file, digest_value
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import locked, write_bytes
from pipeline.utils.journal import Journal
from pipeline.utils.version import VERSION
from pipeline.workflows.check import check
from pipeline.workflows.export_folder import check_export_folder, check_graph_overwrite, describe, live_graph
from pipeline.workflows.learn.state import HISTORY, PREVIOUS, Attempt, Served, State, history_with, read_history
from pipeline.workflows.results import Learned

log = logging.getLogger(__name__)

DEFAULTS = {"backbone": "siglip-b16", "views": ["original"], "data.split": "none"}
TRAY_BACKBONES = "dinov2-s14-336+siglip-b16"
"""DINOv2's fine grid finds the portions, and SigLIP names them."""


def learn(
    photos: Sequence[Path],
    out: Path,
    settings: Mapping[str, Any],
    cache: Path,
    runs: Path,
    force: bool = False,
    stage: str | None = None,
) -> Learned:
    if not photos:
        raise PipelineError("Name a folder or a table of photos to learn from.")
    if not (photos[0].exists() or out.exists()):
        raise PipelineError(f"{photos[0]} does not exist.")
    with locked_model_folder(out):
        try:
            result = _learn(photos, out, settings, Cache(cache), runs, force, stage)
        except PipelineError as error:
            if State.load(out).live:
                write_bytes(out / HISTORY, history_with(out, Attempt(verdict="stopped", reasons=[str(error)])))
            raise
        note_model(out, runs)
        return result


@contextmanager
def locked_model_folder(out: Path) -> Iterator[None]:
    """Refuse a folder in which we would replace a user's file. Then keep any other `learn` or `rollback` out of it."""
    check_export_folder(out)
    check_graph_overwrite(out / PREVIOUS)
    State.load(out)
    read_history(out)
    (out / LEARNED).mkdir(parents=True, exist_ok=True)
    with locked(out / LEARNED / "learn.lock"):
        yield


def note_model(out: Path, runs: Path) -> None:
    """Make it the folder that commands use when they are given none."""
    if live := State.load(out).live:
        note_last(runs, live.stage, out)


def _learn(
    photos: Sequence[Path],
    out: Path,
    settings: Mapping[str, Any],
    cache: Cache,
    runs: Path,
    force: bool,
    stage: str | None,
) -> Learned:
    state, named = State.load(out), with_absolute_paths({"data.also": list(photos)})["data"]["also"]
    first, *also = present = _present(named, state)
    for source in (each for each in named if each not in present):
        log.info("%s is not there yet, so there is nothing to learn from it", source)
    asked = with_absolute_paths(merge(DEFAULTS, settings, {"dataset": first, "data.also": also}))
    _, dataset, manifest = check(cache, build(asked), quick=True)
    stage = stage or ("locate" if manifest.portions or _serves_trays(out) else "best")
    if stage == "locate" and not merge(settings).get("backbone"):
        asked["backbone"] = TRAY_BACKBONES
    config = build(asked)
    corrections = [recorded(Path(source))[:1] for source in also]
    inputs = digest_value([VERSION, asked, stage, dataset, corrections, _stamps(config.backbone)])
    if state.live and state.stamp == _stamp(inputs, out, state.live) and not _menu_has_changed(out, state):
        log.info("%s\nNothing has changed, so %s stays as it is", "\n".join(summary_lines(manifest, 30)), out)
        return Learned(str(out / KEPT / state.live.run), 0, False, state.top1, state.top1, figure=state.figure)
    from pipeline.workflows.learn.folder import ModelFolder
    from pipeline.workflows.learn.update import Update

    folder = ModelFolder(out, runs)
    _present(named, folder.state)  # A folder of an earlier release has only now told what it was learned from.
    result = Update(folder, config, cache).run(stage, force)
    if result.refusal and folder.state.live:
        folder.save(folder.state.updated(sources=sorted({*folder.state.sources, *also})))
    elif not result.refusal and (live := folder.state.live):
        folder.save(
            folder.state.updated(sources=also, figure=result.figure, top1=result.after, stamp=_stamp(inputs, out, live))
        )
    return result


def _serves_trays(out: Path) -> bool:
    with suppress(OSError, ValueError, KeyError):
        return Description.parse((out / DESCRIPTION).read_text(encoding="utf-8")).trays
    return bool((live := State.load(out).live) and live.stage == "locate")


def _present(named: Sequence[str], state: State) -> list[str]:
    """The service makes its folder with the first correction, so that may be missing until it has once been read."""
    present = [source for source in named if Path(source).exists()]
    for source in (each for each in named if each not in present):
        if source == named[0] or Path(source).suffix.lower() in LABEL_FILES:
            raise PipelineError(f"{source} does not exist.")
        if source in state.sources or len(present[1:]) < len(state.sources):
            raise PipelineError(
                f"{source} is gone, though the live model learned from it. Put it back, or stop naming it."
            )
    return present


def _menu_has_changed(out: Path, state: State) -> bool:
    """The earlier run's menu counts too: a program that had it open may have saved to it."""
    assert state.live
    journals = (Journal(out / KEPT / each.run / "menu.jsonl") for each in (state.live, state.previous) if each)
    live, *earlier = ([entry["id"] for entry in journal.read() if "id" in entry] for journal in journals)
    return live != state.live.changes or any(set(ids) - set(live) - state.undone for ids in earlier)


def _stamp(inputs: str, out: Path, live: Served) -> str:
    files = [out / GRAPH, out / DESCRIPTION, out / KEPT / live.run / "run.json"]
    return digest_value([inputs, [digest_file(path) for path in files if path.is_file()]])


def _stamps(backbone: str) -> list[int]:
    """When the files of a backbone on disk last changed."""
    paths = [Path(name.rpartition(":")[2]) for name in backbone.split("+")]
    return [each.stat().st_mtime_ns for path in paths if path.exists() for each in (path, *sorted(path.glob("*")))]


def rollback(out: Path, runs: Path) -> None:
    """The two models change places, so a second rollback undoes the first."""
    from pipeline.workflows.learn.folder import ModelFolder

    if not (out / PREVIOUS).exists():
        raise PipelineError(f"{out} holds no earlier model. `pipeline learn` keeps one when it replaces a model.")
    with locked_model_folder(out):
        if not (graph := live_graph(out, PREVIOUS)):
            raise PipelineError(f"{out / PREVIOUS} is damaged, so there is no earlier model to go back to.")
        folder, description = ModelFolder(out, runs), describe(graph)
        left, back = folder.state.live, folder.state.previous
        undoes_a_rollback = folder.state.rolled_back == description.run
        state = folder.state.updated(
            live=back and back.model_copy(update={"since": time.time()}),
            previous=left,
            rolled_back=folder.description.run if folder.description and not undoes_a_rollback else "",
            stamp="",
        )
        if back:
            folder.forget(back, state.undone)
        attempt = Attempt(verdict="rolled back", run=description.run, menu=description.labels)
        folder.replace(graph, description, state, attempt)
        note_model(out, runs)
        log.info("%s holds the earlier model again, with %d dishes", out, len(description.labels))
