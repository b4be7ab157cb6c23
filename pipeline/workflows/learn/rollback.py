"""`pipeline rollback`."""

import logging
import time
from pathlib import Path

from pipeline.utils.errors import PipelineError
from pipeline.workflows.export_folder import describe, live_graph
from pipeline.workflows.learn.command import locked_model_folder, note_model
from pipeline.workflows.learn.folder import ModelFolder
from pipeline.workflows.learn.state import PREVIOUS, Attempt

log = logging.getLogger(__name__)


def rollback(out: Path, runs: Path) -> None:
    """The two models change places, so a second rollback undoes the first."""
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
