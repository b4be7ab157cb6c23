"""What `learn` leaves beside an export. It needs no torch, so a day on which nothing changed costs little."""

import json
from pathlib import Path

from pydantic import BaseModel

from pipeline.digests import digest_file, digest_value
from pipeline.files import write_json
from pipeline.runs.last import last_runs
from pipeline.seal import unseal
from pipeline.serving.exported import DESCRIPTION, GRAPH

STATE, PREVIOUS = "learned.json", "previous.onnx"


class State(BaseModel):
    """Losing it costs a slower `learn`, and the memory of a rollback."""

    format_version: int = 1
    run: str = ""
    top1: float | None = None
    stamp: str = ""
    """A digest of all that `learn` read and wrote."""
    rolled_back: str = ""
    """The identity of the run that the user went back from."""

    @classmethod
    def load(cls, out: Path) -> "State":
        content = (out / STATE).is_file() and unseal("learned", (out / STATE).read_bytes())
        return cls.model_validate(json.loads(content)) if content else cls()

    def save(self, out: Path) -> None:
        write_json(out / STATE, self.model_dump(), "learned")


def stamp(inputs: str, out: Path, run: Path, runs: Path) -> str:
    menus = [
        folder / "menu.jsonl" for folder in dict.fromkeys(each.absolute() for each in (run, *last_runs(runs).values()))
    ]
    files = [out / GRAPH, out / DESCRIPTION, run / "run.json", *menus]
    return digest_value([inputs, [digest_file(path) for path in files if path.is_file()]])
