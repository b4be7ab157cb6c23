"""Whatever is done to a model folder, in whatever order, it serves the menu that a simple model of it predicts."""

import os
import random
import shutil
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest

from pipeline import api
from pipeline.model.record import Record
from pipeline.serving.corrections import CorrectionStore
from pipeline.workflows.learn.folder import locked_model_folder
from pipeline.workflows.learn.state import Nights
from tests import tiny
from tests.cli.test_outputs import contents
from tests.workflows.learn.conftest import FOUR, served, tap


class Killed(BaseException):
    pass


@dataclass
class Published:
    """A model: its dishes' photos, and the changes and corrections that it serves."""

    photos: dict
    changes: list = field(default_factory=list)
    corrections: dict = field(default_factory=dict)

    @property
    def names(self):
        """A change is (dish, new name or None, whether it adds the dish, a number of its own)."""
        names = {dish: dish for dish in self.photos}
        for dish, name, adds, _ in self.changes:
            if adds or (name and dish in names):
                names[dish] = name
            elif not name:
                names.pop(dish, None)
        return names

    @property
    def menu(self):
        corrected = list(self.corrections.values())
        return {name: self.photos.get(dish, 0) + corrected.count(dish) for dish, name in self.names.items()}


class Canteen:
    def __init__(self, learn, seed):
        self.random, self.numbers, self.run = random.Random(seed), count(100), learn
        self.photos, self.changes, self.corrections, self.rolled_back = dict(FOUR), [], {}, set()
        self.live, self.previous, self.backups = Published(dict(FOUR)), None, []
        self.is_back, self.ever_learned = False, set()
        CorrectionStore(Path("corrections"), 10**9)
        learn("corrections")

    def _tonight(self):
        changes = [change for change in self.changes if change not in self.rolled_back]
        corrections = {number: dish for number, dish in self.corrections.items() if number not in self.rolled_back}
        return Published(dict(self.photos), changes, corrections)

    def change_the_menu(self):
        recognizer, names = api.Recognizer.load("model"), self._tonight().names
        dish, name = self.random.choice(list(names)), f"dish {next(self.numbers)}"
        if (kind := self.random.choice(["add", "rename", "rename", "remove"])) == "add":
            recognizer.add(dish := name)
        elif kind == "remove" and dish not in list(FOUR)[:2]:
            recognizer.remove(names[dish])
            name = None
        else:
            recognizer.rename(names[dish], name)
        recognizer.save()
        self.changes.append((dish, name, kind == "add", next(self.numbers)))

    def correct(self):
        dish = self.random.choice([dish for dish in self.live.names if dish in FOUR])
        photo = tiny.draw(Path("tray.png"), *tiny.MENU[dish], next(self.numbers))
        self.corrections[tap(self.live.names[dish], photo)] = dish

    def take_a_correction_back(self):
        if self.corrections:
            del self.corrections[number := self.random.choice(list(self.corrections))]
            CorrectionStore(Path("corrections"), 10**9).take_back(number)

    def delete_a_photo(self):
        dish = self.random.choice(list(FOUR))
        min(Path("photos", dish).iterdir()).unlink()
        self.photos[dish] -= 1

    def delete_what_only_saves_time(self):
        shutil.rmtree(self.random.choice(["cache", "runs"]), ignore_errors=True)

    def copy_without_hidden_files_or_times(self):
        for folder in filter(Path.exists, map(Path, ("model", "corrections", "photos"))):
            shutil.copytree(folder.rename("old"), folder, ignore=shutil.ignore_patterns(".*"))
            shutil.rmtree("old")
            for path in folder.rglob("*"):
                os.utime(path, (0, self.random.randrange(2**31)))

    def restore_one_file(self):
        """The record is the one file that an older copy cannot stand in for, and a rollback needs its own graph."""
        if self.backups:
            path, content = self.random.choice(self.backups)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            self.learn()

    def learn(self):
        self._learned(self.run("corrections", "--force")["replaced"])
        files = contents("model") | contents("corrections") | contents("runs")
        self.backups += [each for each in files.items() if each[0].suffix not in (".sqlite", ".onnx")]

    def _learned(self, replaced):
        if self.previous and self.is_back and self.corrections.keys() <= self.ever_learned:
            self.rolled_back -= self.previous.corrections.keys()  # Forcing, with nothing new, lets them in again.
        if replaced:
            self.live, self.previous, self.is_back = self._tonight(), self.live, False
            self.ever_learned |= self.live.corrections.keys()
        assert self.live.menu == self._tonight().menu

    def roll_back(self):
        if self.previous:
            api.rollback("model")
            left, back = ({*each.changes, *each.corrections} for each in (self.live, self.previous))
            self.rolled_back = (self.rolled_back | left - back) - (back - left)
            self.live, self.previous, self.is_back = self.previous, self.live, not self.is_back

    def kill_learn(self):
        """The folder is copied as it is at one of the renames, so that no `finally` can tidy it."""
        renames, last, real, before = count(), self.random.randrange(14), os.replace, self._live_since()

        def rename(source, target):
            if "model" in Path(target).parts and next(renames) == last:
                shutil.copytree("model", "killed", symlinks=True)
                raise Killed
            real(source, target)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", rename)
            try:
                self.run("corrections", "--force")
            except Killed:
                shutil.rmtree("model")
                Path("killed").rename("model")
        assert served() in (self.live.menu, self._tonight().menu) or self.is_back
        with locked_model_folder(Path("model")):  # As the next command would, it finishes what the record says.
            if self._live_since() != before:
                self._learned(True)

    def _live_since(self):
        return len(Nights(Record(Path("model"))).history)


STEPS = {
    Canteen.change_the_menu: 5,
    Canteen.correct: 3,
    Canteen.take_a_correction_back: 1,
    Canteen.delete_a_photo: 1,
    Canteen.delete_what_only_saves_time: 1,
    Canteen.copy_without_hidden_files_or_times: 1,
    Canteen.restore_one_file: 1,
    Canteen.learn: 2,
    Canteen.roll_back: 3,
    Canteen.kill_learn: 2,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
def test_the_served_menu_is_the_expected_one(learn, seed):
    canteen = Canteen(learn, seed)
    steps = [step for step, often in STEPS.items() for _ in range(2 * often)]
    for step in [*canteen.random.sample(steps, len(steps)), Canteen.learn]:
        print(step.__name__)
        step(canteen)
        assert served() == canteen.live.menu
