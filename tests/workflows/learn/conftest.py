import shutil
from pathlib import Path

import pytest

from pipeline.data.corrections import file_name, folder_name
from pipeline.serving.corrections import CorrectionStore
from pipeline.serving.exported import Exported
from pipeline.workflows.learn.state import Attempt
from tests import tiny

FOUR = dict.fromkeys(tiny.MENU, 8)


@pytest.fixture
def learn(models, cli):
    tiny.save_menu(Path("photos"))

    def run(*more, status=0, as_json=True, backbone="siglip", photos="photos", out="model"):
        line = ["learn", photos, *more, "--out", out, "--backbone", models / backbone, "--set", "best.quick=true"]
        return cli(*line, *["--json"] * as_json, status=status)

    return run


def read_history(model):
    return list(map(Attempt.model_validate_json, Path(model, "history.jsonl").read_text().splitlines()))


def served(model="model"):
    return {dish.name: dish.photos for dish in Exported.open(Path(model)).description.dishes}


def correct(dish, photo):
    """As a release without notes stored it."""
    path = Path("corrections", folder_name(dish), file_name(photo.read_bytes(), "png"))
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(photo, path)


def tap(dish, photo):
    """As the service stores it. Returns the correction's id."""
    about = Exported.open(Path("model")).description if Path("model/model.onnx").exists() else None
    store, ids = CorrectionStore(Path("corrections"), 10**9), dict(zip(about.labels, about.ids)) if about else {}
    return store.store(photo.read_bytes(), photo.suffix[1:].upper(), [dish], ids).id
