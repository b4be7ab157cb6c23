"""A model folder: the export, and all that `learn` needs from yesterday. docs/canteen.md has the layout."""

import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from pipeline.model.last import KEPT, STATE, folder_name
from pipeline.model.menu import Menu
from pipeline.model.run import LOCK, MENU, RUN_FILE, Run, has_menu
from pipeline.serving.exported import Description
from pipeline.utils.errors import Damaged
from pipeline.utils.files import locked, write_bytes
from pipeline.utils.journal import Journal
from pipeline.workflows.export import menu_digest
from pipeline.workflows.export_folder import describe, live_graph, publish
from pipeline.workflows.learn.state import FITTED, HISTORY, PREVIOUS, Attempt, Served, State, history_with

RUN_NAME = re.compile(r"[a-z-]+-[0-9a-f]{10}(-\d+)?")


@dataclass(frozen=True)
class Kept:
    """A published model, with its run."""

    served: Served
    run: Run

    @cached_property
    def menu(self) -> Menu:
        """With any changes that are not served yet."""
        return Menu(self.run)

    @cached_property
    def served_menu(self) -> Menu:
        return Menu(self.run, len(self.served.changes))


class ModelFolder:
    """Use it only while `locked_model_folder` holds the folder."""

    def __init__(self, out: Path, runs: Path) -> None:
        """A model that `export`, or an earlier release, put there is taken in, if its run is in `runs`."""
        self.out, self.state, self.graph = out, State.load(out), live_graph(out)
        self.description = describe(self.graph) if self.graph else None
        if self.description and not self.state.live and (live := self._take_in(self.description, runs)):
            earlier = live_graph(out, PREVIOUS)
            previous = self._take_in(describe(earlier), runs, live.run) if earlier else None
            sources = self.state.sources or self._open(live).run.config.data.also
            self.state = self.state.updated(live=live, previous=previous, sources=sources, run="")
            self.forget(live, self.state.undone)
            self.save(self.state)
        elif self.description and self.state.live and self.is_known:  # `export` may have served later changes.
            self.state = self.state.updated(live=_as_exported(self._open(self.state.live), self.description))
        self.live = self._open(self.state.live) if self.state.live else None
        self.previous = self._open(self.state.previous) if self.state.previous else None

    @property
    def is_known(self) -> bool:
        """Whether the folder has the run behind the model that it serves, or else is a new one."""
        if self.description:
            return bool(self.state.live and self.state.live.identity == self.description.run)
        return bool(self.state.live) or not any(map(has_menu, _runs_in(self.out / KEPT)))

    def _open(self, served: Served) -> Kept:
        if not (path := self.out / KEPT / served.run).is_dir():
            raise Damaged(
                f"{path} is gone, and with it the menu's changes. Restore the whole of {self.out}, "
                f"or delete {self.out / STATE} and learn with --force."
            )
        return Kept(served, Run.open(path))

    def _take_in(self, description: Description, runs: Path, taken: str = "") -> Served | None:
        name = folder_name("*", description.run)
        kept = sorted((self.out / KEPT).glob(f"{name}*/{RUN_FILE}"))
        noted = Path(self.state.run or runs).parent.glob(f"{name}/{RUN_FILE}")
        if not (record := next(chain(kept, noted, runs.glob(f"*/{name}/{RUN_FILE}")), None)):
            return None
        run = Run.open(record.parent)
        if not kept or run.path.name == taken:
            run = self.copy_in(run)
        served = Served(
            run=run.path.name,
            stage=run.about.stage,
            identity=run.about.id,
            changes=[change.id for change in Menu(run).history],
            precision=description.precision,
            thresholds=run.thresholds,
        )
        return _as_exported(Kept(served, run), description)

    def copy_in(self, run: Run) -> Run:
        name = folder_name(run.about.stage, run.about.id)
        names = (f"{name}-{number}" if number > 1 else name for number in count(1))
        run.copy_to(path := next(path for each in names if not (path := self.out / KEPT / each).exists()))
        return Run.open(path)

    def forget(self, served: Served, changes: Collection[str]) -> None:
        """Take some changes out of a model's menu."""
        if changes:
            with locked((path := self.out / KEPT / served.run) / LOCK):
                journal = Journal(path / MENU)
                journal.replace([entry for entry in journal.read() if entry.get("id") not in changes])

    def save(self, state: State) -> None:
        write_bytes(self.out / STATE, state.as_bytes())
        self.state = state

    def replace(self, graph: bytes, description: Description, state: State, attempt: Attempt) -> None:
        """Serve another model. The export, the one before it, the state and the history change as one."""
        beside = {STATE: state.as_bytes(), HISTORY: history_with(self.out, attempt)}
        publish(self.out, graph, description, beside | ({PREVIOUS: self.graph} if self.graph else {}))
        self.state, self.graph, self.description = state, graph, description

    def unused_runs(self) -> Iterator[Path]:
        """While it is not known which run is live, any with a menu may be the one."""
        used = {each.run for each in (self.state.live, self.state.previous) if each}
        return (
            path
            for path in _runs_in(self.out / KEPT)
            if path.name not in used and (self.state.live or not has_menu(path))
        )

    def keep_fits(self, identities: Collection[str]) -> None:
        """Delete the others. A fit has no menu, and only saves training again."""
        for path in _runs_in(self.out / FITTED):
            if not any(path.name.endswith(folder_name("", identity)) for identity in identities):
                delete_run(path)


def delete_run(path: Path) -> None:
    """The record goes first, so what a kill leaves is not taken for a run."""
    (path / RUN_FILE).unlink(missing_ok=True)
    shutil.rmtree(path)


def _runs_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*/") if RUN_NAME.fullmatch(path.name)]


def _as_exported(kept: Kept, description: Description) -> Served:
    """With the changes that an export holds, which are the first so many of its run's."""
    if menu_digest(kept.served.changes) == description.menu and kept.served.precision == description.precision:
        return kept.served
    ids = [change.id for change in kept.menu.history]
    served = next((ids[:n] for n in range(len(ids), -1, -1) if menu_digest(ids[:n]) == description.menu), [])
    return kept.served.model_copy(update={"changes": served, "precision": description.precision})
