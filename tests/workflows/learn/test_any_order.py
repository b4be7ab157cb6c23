"""Whatever is done to a model folder, in whatever order, it serves the menu that a simple model of it predicts."""

import os
import random
import shutil
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import pytest

from pipeline import api
from pipeline.serving.corrections import CorrectionStore
from tests import tiny
from tests.workflows.learn.conftest import FOUR, served, tap


class Killed(BaseException):
    pass


@dataclass
class Expected:
    """A published model: its dishes' photos, the changes that it serves, and those that were made to it since."""

    photos: dict
    changes: list = field(default_factory=list)
    pending: list = field(default_factory=list)

    def names(self, changes):
        """A change is (dish, new name or None, whether it adds the dish)."""
        names = {dish: dish for dish in self.photos}
        for dish, name, adds in changes:
            if adds or (name and dish in names):
                names[dish] = name
            elif not name:
                names.pop(dish, None)
        return names

    @property
    def menu(self):
        return {name: self.photos.get(dish, 0) for dish, name in self.names(self.changes).items()}


class Canteen:
    def __init__(self, learn, seed):
        self.random, self.numbers, self.run = random.Random(seed), count(100), learn
        self.photos, self.corrections, self.previous = dict(FOUR), [], None
        self.live = Expected(dict(FOUR))
        learn("corrections")

    def change_the_menu(self):
        recognizer, names = api.Recognizer.load("model"), self.live.names(self.live.changes + self.live.pending)
        dish, name = self.random.choice(list(names)), f"dish {next(self.numbers)}"
        if (kind := self.random.choice(["add", "rename", "rename", "remove"])) == "add":
            recognizer.add(dish := name)
        elif kind == "remove" and dish not in list(FOUR)[:2]:
            recognizer.remove(names[dish])
            name = None
        else:
            recognizer.rename(names[dish], name)
        recognizer.save()
        self.live.pending.append((dish, name, kind == "add"))

    def correct(self):
        names = self.live.names(self.live.changes)
        dish = self.random.choice([dish for dish in names if dish in FOUR])
        photo = tiny.draw(Path("tray.png"), *tiny.MENU[dish], next(self.numbers))
        self.corrections.append((tap(names[dish], photo), dish))
        self.photos[dish] += 1

    def take_a_correction_back(self):
        if self.corrections:
            number, dish = self.corrections.pop(self.random.randrange(len(self.corrections)))
            CorrectionStore(Path("corrections"), 10**9).take_back(number)
            self.photos[dish] -= 1

    def delete_a_photo(self):
        dish = self.random.choice(list(FOUR))
        min(Path("photos", dish).iterdir()).unlink()
        self.photos[dish] -= 1

    def delete_what_only_saves_time(self):
        shutil.rmtree(self.random.choice(["cache", "runs"]), ignore_errors=True)

    def learn(self):
        self._learned(self.run("corrections", "--force")["replaced"])

    def _tonight(self):
        live, late = self.live, self.previous.pending if self.previous else []
        changes = live.changes + live.pending
        return Expected(dict(self.photos), changes + [change for change in late if change not in changes])

    def _learned(self, replaced):
        if replaced:
            self.live, self.previous = self._tonight(), replace(self.live, pending=[])
        assert self.live.menu == self._tonight().menu

    def roll_back(self):
        if self.previous:
            api.rollback("model")
            self.live, self.previous = self.previous, self.live

    def kill_learn(self):
        """The folder is copied as it is at one of the renames, so that no `finally` can tidy it."""
        renames, last, real, before = count(), self.random.randrange(40), os.replace, self._live_since()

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
        if self._live_since() != before:
            self._learned(True)
        else:  # It may have brought the changes of the earlier model over.
            self.live.pending = (
                self._tonight().changes[len(self.live.changes) :] if self._has_late() else self.live.pending
            )

    def _live_since(self):
        return Path("model/history.jsonl").read_text()

    def _has_late(self):
        return {dish.name for dish in api.Recognizer.load("model").menu} == set(self._tonight().menu)


STEPS = {
    Canteen.change_the_menu: 5,
    Canteen.correct: 3,
    Canteen.take_a_correction_back: 1,
    Canteen.delete_a_photo: 1,
    Canteen.delete_what_only_saves_time: 1,
    Canteen.learn: 3,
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
