"""A model folder: its record, and the exports and runs that follow from it. docs/canteen.md has the layout.

A model goes live in one transaction and then one rename. `settle` finishes whatever a kill has left between the two.
"""

import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from pipeline.model.last import HISTORY, KEPT, LEARNED, OLD_FITS, OLD_STATE, folder_name, old_state
from pipeline.model.record import Record
from pipeline.serving.exported import GRAPH, Description
from pipeline.utils.checksums import is_ours, refuse_to_replace
from pipeline.utils.files import locked, write_bytes
from pipeline.workflows.export_folder import (
    check_export_folder,
    check_graph_overwrite,
    describe,
    live_graph,
    menu_digest,
    publish,
)
from pipeline.workflows.learn.state import Attempt, Nights, Served, State

PREVIOUS, NEXT = "previous.onnx", f"{LEARNED}/next.onnx"
RUN_NAME = re.compile(r"[\w.-]+-[0-9a-f]{10}(-\d+)?")


def open_record(out: Path) -> Record:
    """Only an earlier release's folder, or a new one, needs torch for this."""
    if (record := Record(out)).is_stored:
        return record
    from pipeline.model.upgrade_menu import record_of_model

    return record_of_model(out)


@contextmanager
def locked_model_folder(out: Path) -> Iterator["ModelFolder"]:
    """Refuse a folder in which we would replace a user's file. Then keep any other `learn` or `rollback` out of it."""
    check_export_folder(out)
    check_graph_overwrite(out / PREVIOUS)
    opening = b'{"format_version":1,"time":'
    if (path := out / HISTORY).exists() and not (
        path.is_file() and opening.startswith(path.read_bytes()[: len(opening)])
    ):
        refuse_to_replace(path)
    if not Record(out).is_stored:
        old_state(out)
    (out / LEARNED).mkdir(parents=True, exist_ok=True)
    with locked(out / LEARNED / "learn.lock"):
        yield ModelFolder(out)


class ModelFolder:
    def __init__(self, out: Path) -> None:
        self.out, self.record = out, open_record(out)
        self.nights = Nights(self.record)
        self.state = self.nights.state
        if not self.record.is_stored:
            self.save(self.state)
        self.settle()

    def served(self, name: str = GRAPH) -> Description | None:
        """None if that graph is missing or damaged."""
        return describe(graph) if (graph := live_graph(self.out, name)) else None

    def save(self, state: State, attempt: Attempt | None = None) -> None:
        with self.record.writing():
            self.nights.states.update({"state": state})
            self.nights.attempts.update({uuid.uuid4().hex: attempt} if attempt else {})
        self.state = state

    @contextmanager
    def replacing(self, graph: bytes) -> Iterator[None]:
        """Serve another graph. What is written to the record meanwhile takes effect with it."""
        write_bytes(self.out / NEXT, graph)
        with self.record.writing():
            yield
        self.settle()

    def settle(self) -> None:
        """Make the files say what the record says."""
        graph, state = live_graph(self.out, NEXT), self.nights.state
        if graph and (description := describe(graph)).digest == state.export:
            before = live_graph(self.out)
            if before and before != graph and (not state.previous or state.previous.identity == describe(before).run):
                write_bytes(self.out / PREVIOUS, before)
            publish(self.out, graph, description)
        (self.out / NEXT).unlink(missing_ok=True)
        lines = "".join(f"{attempt.model_dump_json()}\n" for attempt in self.nights.history).encode()
        if lines and not ((path := self.out / HISTORY).exists() and path.read_bytes() == lines):
            write_bytes(self.out / HISTORY, lines)

    def follow_export(self, runs: Path) -> bool:
        """Take up what `export`, or the first `learn`, put in the folder. Returns whether the served model is known."""
        if not (description := self.served()):
            return True
        if live := self.state.live:
            if live.identity != description.run:  # An older graph that was restored is only made again.
                return self.record.runs.get(description.run) is not None
            if (exported := self._as_exported(live, description)) and exported != live:
                self.save(self.state.updated(live=exported))
            return bool(exported)
        if not (live := self._take_in(description, runs)):
            return False
        earlier = self.served(PREVIOUS)
        previous = earlier and self._take_in(earlier, runs)
        self.save(self.state.updated(live=live, previous=previous))
        return True

    def _take_in(self, description: Description, runs: Path) -> Served | None:
        """Copy an export's run into the folder, with its menu, if it is to be found."""
        from pipeline.model.menu import Menu
        from pipeline.model.run import RUN_FILE, Run
        from pipeline.model.upgrade_menu import record_of

        pattern = f"{folder_name('*', description.run)}/{RUN_FILE}"
        places = (
            (self.out / KEPT).glob(pattern),
            Path(self.state.run or runs).parent.glob(pattern),
            runs.glob(f"*/{pattern}"),
        )
        if not (found := next(chain(*places), None)):
            return None
        run, path = Run.open(found.parent), self.out / KEPT / found.parent.name
        with self.record.writing():
            if run.path != path:
                self.record.take_menu(record_of(run))
                run.copy_to(path)
        with (menu := Menu(Run.open(path))).record.writing():
            menu.dishes.enter(run.about.id, run.dataset.manifest, run.dataset.digests)
        self.state = self.state.updated(sources=self.state.sources or run.config.data.also)
        own = {"identity": run.about.id, "stage": run.about.stage, "thresholds": run.thresholds}
        served = Served.model_validate({"run": path.name, "changes": [], "precision": description.precision, **own})
        return self._as_exported(served, description) or served

    def _as_exported(self, served: Served, description: Description) -> Served | None:
        """With the changes that an export holds. None if the record lacks some of them."""
        ids = [key for key, change in self.record.changes.all().items() if not change.undone]
        for changes in chain([served.changes], (ids[:count] for count in range(len(ids), -1, -1))):
            if menu_digest(changes) == description.menu:
                return served.model_copy(update={"changes": changes, "precision": description.precision})
        return None

    def tidy(self, runs: Collection[str]) -> None:
        """Once a model has gone live, delete what no rollback can reach, and what an earlier release kept."""
        from pipeline.model.run import RUN_FILE, delete_journal

        with self.record.writing():
            undone = {key: each for key, each in self.record.changes.all().items() if each.undone}
            self.record.changes.delete(undone)
            self.record.forget_unused_photos()
        kept = {*runs, *(each.run for each in (self.state.live, self.state.previous) if each)}
        for path in chain((self.out / KEPT).glob("*/"), (self.out / OLD_FITS).glob("*/")):
            if path.parent == self.out / KEPT and path.name in kept:
                delete_journal(path)
            elif RUN_NAME.fullmatch(path.name):
                (path / RUN_FILE).unlink(missing_ok=True)  # So that what a kill leaves is not taken for a run.
                shutil.rmtree(path)
        if (self.out / OLD_FITS).exists() and not any((self.out / OLD_FITS).iterdir()):
            (self.out / OLD_FITS).rmdir()
        if is_ours(self.out / OLD_STATE, "learned"):
            (self.out / OLD_STATE).unlink()
