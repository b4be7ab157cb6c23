"""`pipeline rollback`."""

import logging
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.export.folder import claim_folder, describe, live_graph, publish
from pipeline.files import locked, write_bytes
from pipeline.learning.state import PREVIOUS, STATE, State
from pipeline.outputs import claim
from pipeline.runs.last import note_last, run_with_identity

log = logging.getLogger(__name__)


def rollback(out: Path, runs: Path) -> None:
    """The two models change places, so a second rollback undoes the first."""
    claim_folder(out)
    claim(out / STATE, "learned")
    runs.mkdir(parents=True, exist_ok=True)
    with locked(runs / "learn.lock"):
        if not (earlier := live_graph(out, PREVIOUS)):
            raise PipelineError(f"{out} holds no earlier model. `pipeline learn` keeps one when it replaces a model.")
        live, description = live_graph(out), describe(earlier)
        State(rolled_back=describe(live).run if live else "").save(out)
        publish(out, earlier, description)
        if live:
            write_bytes(out / PREVIOUS, live)
        if run := run_with_identity(runs, description.run):
            note_last(runs, run.name.rpartition("-")[0], run)
        log.info("%s holds the earlier model again, with %d dishes", out, len(description.labels))
