"""`pipeline learn`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config import build, merge
from pipeline.data.checks import understood
from pipeline.data.datasets import anchor
from pipeline.digests import digest_value
from pipeline.errors import PipelineError
from pipeline.export.folder import claim_folder, claim_graph
from pipeline.files import locked
from pipeline.learning.state import PREVIOUS, STATE, State, stamp
from pipeline.outputs import claim
from pipeline.precompute.check import check
from pipeline.results import Learned
from pipeline.runs.last import note_last
from pipeline.store.cache import Cache
from pipeline.version import VERSION

log = logging.getLogger(__name__)

DEFAULTS = {"backbone": "siglip-b16", "views": ["original"], "precision": "int8", "data.split": "none"}


def learn(
    photos: Sequence[Path],
    out: Path,
    settings: Mapping[str, Any],
    cache: Path,
    runs: Path,
    force: bool = False,
    stage: str | None = None,
) -> Learned:
    """Each step is whole or absent, and the export changes last. So a kill costs only the step in hand."""
    if not photos:
        raise PipelineError("Name a folder or a table of photos to learn from.")
    claim_folder(out)
    claim_graph(out / PREVIOUS)
    claim(out / STATE, "learned")
    asked = anchor(merge(DEFAULTS, settings, {"dataset": photos[0], "data.also": list(photos[1:])}))
    runs.mkdir(parents=True, exist_ok=True)
    with locked(runs / "learn.lock"):
        _, dataset, manifest = check(Cache(cache), build(asked), quick=True)
        inputs, state = digest_value([VERSION, asked, stage, dataset, _stamps(asked["backbone"])]), State.load(out)
        if (
            state.run
            and state.stamp == stamp(inputs, out, run := Path(state.run), runs)
            and run.is_relative_to(runs.absolute())
        ):
            log.info("%s\nNothing has changed, so %s stays as it is", "\n".join(understood(manifest, 30)), out)
            note_last(runs.absolute(), run.name.rpartition("-")[0], run)
            return Learned(str(runs / run.relative_to(runs.absolute())), 0, False, state.top1, state.top1)
        from pipeline.learning.update import update

        result = update(asked, out, cache, runs, state.rolled_back, force, stage)
        if not result.refusal:
            run = Path(result.run).absolute()
            State(run=str(run), top1=result.after, stamp=stamp(inputs, out, run, runs)).save(out)
        return result


def _stamps(backbone: str) -> list[int]:
    """When the files of a backbone on disk last changed."""
    paths = [Path(name.rpartition(":")[2]) for name in backbone.split("+")]
    return [each.stat().st_mtime_ns for path in paths if path.exists() for each in (path, *sorted(path.glob("*")))]
