"""`serve --log`."""

import json
import os
from pathlib import Path

import pytest

from pipeline.data.manifest import Correction
from pipeline.serving.log import Day, ServiceLog, by_day
from pipeline.utils.errors import PipelineError
from tests.serving.test_service import post

FIXTURE = Path(__file__).parent.parent / "formats/log-1.jsonl"


def test_each_answer_and_correction_has_a_line_and_no_photo(serving, soup):
    with serving("--corrections", "fixed", "--log", "logs/till.jsonl") as client:
        first, second = (post(client, soup.read_bytes()).json() for _ in range(2))
        stored = client.post("/corrections", files={"photo": soup.read_bytes()}, data={"dish": "红烧肉"}).json()
        assert by_day(Path("logs/till.jsonl"))[0][1:] == (2, 2 * first["unsure"], 1)
        Path("logs/till.jsonl").rename("rotated")
        client.delete(f"/corrections/{stored['id']}")
        assert first["id"] != second["id"] and first["model"] == client.get("/healthz").json()["run"]
    text = Path("rotated").read_text() + Path("logs/till.jsonl").read_text()
    lines = list(map(json.loads, text.splitlines()))
    assert [(line["event"], line["id"], line.get("dishes")) for line in lines] == [
        ("answer", first["id"], ["soup"]),
        ("answer", second["id"], ["soup"]),
        ("correction", stored["id"], ["红烧肉"]),
        ("withdrawal", stored["id"], None),
    ]
    assert lines[2]["answer"] == second["id"] and "lunch" not in text and len(text) < 1200


def test_a_stored_log_is_counted_by_day():
    """It has a withdrawn correction, one that confirms its answer, two of one answer, and a line that was cut short."""
    assert by_day(FIXTURE) == [Day("2026-03-01", 3, 1, 1), Day("2026-03-02", 2, 2, 1)]


def test_a_users_own_file_is_neither_written_nor_read_as_a_log():
    (mine := Path("notes.txt")).write_text("mine\n")
    for use in (ServiceLog, by_day):
        with pytest.raises(PipelineError, match="not a log"):
            use(mine)
    assert mine.read_text() == "mine\n"


def test_the_log_may_be_a_stream():
    reading, writing = os.pipe()
    ServiceLog(Path(f"/dev/fd/{writing}")).withdrawn(Correction(7, "", [], 0, 0))
    assert json.loads(os.read(reading, 999))["id"] == 7


def test_rotated_logs_are_read_as_one_in_any_order():
    lines = FIXTURE.read_text().splitlines(keepends=True)
    Path("log.1").write_text("".join(lines[:3]))
    Path("log").write_text("".join(lines[2:]))
    assert by_day(Path("log"), Path("log.1")) == by_day(FIXTURE)
