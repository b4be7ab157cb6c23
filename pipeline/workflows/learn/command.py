"""`pipeline learn` and `pipeline rollback`. A night on which nothing has changed imports no torch."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.config import build, merge
from pipeline.data.checks import summary_lines
from pipeline.data.datasets import read_dataset, with_absolute_paths
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.readers.layout import LABEL_FILES
from pipeline.features.cache import Cache
from pipeline.model.last import KEPT, note_last
from pipeline.serving.exported import DESCRIPTION, GRAPH, Description
from pipeline.utils.digests import digest_file, digest_value
from pipeline.utils.errors import PipelineError
from pipeline.utils.version import VERSION
from pipeline.workflows.check import dataset_digest
from pipeline.workflows.export_folder import describe, live_graph
from pipeline.workflows.learn.corrections import Corrections
from pipeline.workflows.learn.folder import PREVIOUS, ModelFolder, locked_model_folder
from pipeline.workflows.learn.state import Attempt, Served, State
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
    with locked_model_folder(out) as folder:
        try:
            result = _learn(photos, folder, settings, Cache(cache), runs, force, stage)
        except PipelineError as error:
            if (state := folder.nights.state).live:
                folder.save(state, Attempt(verdict="stopped", reasons=[str(error)]))
            raise
        finally:
            folder.settle()
        if folder.state.live:
            note_last(runs, folder.state.live.stage, out)
        return result


def _learn(
    photos: Sequence[Path],
    folder: ModelFolder,
    settings: Mapping[str, Any],
    cache: Cache,
    runs: Path,
    force: bool,
    stage: str | None,
) -> Learned:
    is_known = None if folder.state.live else folder.follow_export(runs)
    out, state, named = folder.out, folder.state, with_absolute_paths({"data.also": list(photos)})["data"]["also"]
    first, *also = present = _present(named, state)
    for source in (each for each in named if each not in present):
        log.info("%s is not there yet, so there is nothing to learn from it", source)
    asked = with_absolute_paths(merge(DEFAULTS, settings, {"dataset": first, "data.also": also}))
    corrections = Corrections(folder, also, prints := Fingerprints(cache.root), cache.root, force)
    manifest = read_dataset(build(asked), cache.root, prints=prints, resolve_corrections=corrections.resolve)
    if corrections.left_out:
        log.info("%d corrections were rolled back, and stay out until they are made again", corrections.left_out)
    stage = stage or ("locate" if manifest.portions or _serves_trays(folder) else "best")
    if stage == "locate" and not merge(settings).get("backbone"):
        asked["backbone"] = TRAY_BACKBONES
    config, dataset = build(asked), dataset_digest(cache, build(asked), manifest, prints)
    inputs = digest_value([VERSION, asked, stage, dataset, list(corrections.found), _stamps(config.backbone)])
    if state.live and state.stamp == _stamp(inputs, folder) and not corrections.overruled:
        log.info("%s\nNothing has changed, so %s stays as it is", "\n".join(summary_lines(manifest, 30)), out)
        result = Learned(str(out / KEPT / state.live.run), 0, False, state.top1, state.top1, figure=state.figure)
    else:
        from pipeline.workflows.learn.update import Update

        is_known = folder.follow_export(runs) if is_known is None else is_known
        result = Update(folder, corrections, config, cache).run(manifest, prints, stage, force, is_known)
    if result.refusal:
        state = folder.state.updated(sources=sorted({*folder.state.sources, *also}) if folder.state.live else [])
    else:
        ended = {"sources": also, "figure": result.figure, "top1": result.after, "stamp": _stamp(inputs, folder)}
        state = folder.state.updated(**ended, attempts_settled=len(folder.nights.attempts.keys()))
    if state != folder.state:
        folder.save(state)
    return result


def _serves_trays(folder: ModelFolder) -> bool:
    with suppress(OSError, ValueError, KeyError):
        return Description.parse((folder.out / DESCRIPTION).read_text(encoding="utf-8")).trays
    return bool((live := folder.state.live) and live.stage == "locate")


def _present(named: Sequence[str], state: State) -> list[str]:
    """The service makes its folder when it starts, so that may be missing until it has once been read."""
    present = [source for source in named if Path(source).exists()]
    for source in (each for each in named if each not in present):
        if source == named[0] or Path(source).suffix.lower() in LABEL_FILES:
            raise PipelineError(f"{source} does not exist.")
        if source in state.sources or len(present[1:]) < len(state.sources):
            raise PipelineError(
                f"{source} is gone, though the live model learned from it. Put it back, or stop naming it."
            )
    return present


def _stamp(inputs: str, folder: ModelFolder) -> str:
    """It matches the last one only while every change to the menu is served, and the live model's files are whole."""
    live, out = folder.state.live, folder.out
    changes = [key for key, change in folder.record.changes.all().items() if not change.undone]
    if not live or changes != live.changes:
        return uuid.uuid4().hex
    files = [out / GRAPH, out / DESCRIPTION, *sorted((out / KEPT / live.run).glob("*"))]
    return digest_value([inputs, [digest_file(path) for path in files if path.is_file()]])


def _stamps(backbone: str) -> list[int]:
    """When the files of a backbone on disk last changed."""
    paths = [Path(name.rpartition(":")[2]) for name in backbone.split("+")]
    return [each.stat().st_mtime_ns for path in paths if path.exists() for each in (path, *sorted(path.glob("*")))]


def rollback(out: Path, runs: Path) -> None:
    """The two models change places, so a second rollback undoes the first."""
    if not (out / PREVIOUS).exists():
        raise PipelineError(f"{out} holds no earlier model. `pipeline learn` keeps one when it replaces a model.")
    with locked_model_folder(out) as folder:
        if not (graph := live_graph(out, PREVIOUS)):
            raise PipelineError(f"{out / PREVIOUS} is damaged, so there is no earlier model to go back to.")
        folder.follow_export(runs)
        description, served, state = describe(graph), folder.served(), folder.state
        left, back = (
            state.live,
            state.previous if state.previous and state.previous.identity == description.run else None,
        )
        with folder.replacing(graph):
            if left and back:
                _undo(folder, left, back)
            state = state.updated(
                live=back,
                export=description.digest,
                previous=left,
                best=None,
                rolled_back=served.run if served and state.rolled_back != description.run else "",
                stamp="",
            )
            folder.save(state, Attempt(verdict="rolled back", run=description.run, menu=description.labels))
        if back:
            note_last(runs, back.stage, out)
        log.info("%s holds the earlier model again, with %d dishes", out, len(description.labels))


def _undo(folder: ModelFolder, left: Served, back: Served) -> None:
    """Set aside what went live with the model that is left. A photo that was withdrawn is deleted, and stays so."""
    changes, corrections = folder.record.changes.all(), folder.nights.corrections.all()
    for key in (set(left.changes) ^ set(back.changes)) & changes.keys():
        undone = key in left.changes and changes[key].action != "withdraw"
        folder.record.changes.update({key: changes[key].model_copy(update={"undone": undone})})
    for key in (set(left.corrections) ^ set(back.corrections)) & corrections.keys():
        folder.nights.corrections.update(
            {key: corrections[key].model_copy(update={"rolled_back": key in left.corrections})}
        )
