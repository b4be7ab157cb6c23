"""A command replaces only what it wrote, and replaces it whole or not at all."""

import errno
import hashlib
import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from pipeline import api
from pipeline.utils.checksums import has_seal

WRITERS = {
    "metrics": (["evaluate", "--run", "RUN", "--out", "out/x"], "out/x"),
    "curve": (["evaluate", "--run", "RUN", "--curve", "out/x"], "out/x"),
    "report": (["report", "--run", "RUN", "--out", "out/x"], "out/x"),
    "receipt": (["check", "--receipt", "out/x"], "out/x"),
    "run": (["train", "--stage", "zero-shot", "--out", "out"], "out/model.safetensors"),
    "table": (["experiment", "tables.yaml", "t", "--out", "out"], "out/t.md"),
}


@contextmanager
def files_of_at_most(size):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir() if not path.is_dir()}


def command(project, writer):
    line, target = WRITERS[writer]
    table = {"title": "T", "worlds": ["closed"], "rows": [{"label": "z", "stage": "zero-shot"}]}
    Path("tables.yaml").write_text(json.dumps({"seeds": [0], "tables": {"t": table}}))
    line = [project.train("zero-shot") if word == "RUN" else word for word in line]
    return [*line, "--cache", project.cache], Path(target)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_users_file_is_kept_and_our_own_is_replaced(project, cli, writer):
    line, target = command(project, writer)
    Path("out").mkdir()
    Path(target).write_text('{"auc": "mine"}')
    assert "out" in cli(*line, status=1)
    assert contents("out") == {Path(target): b'{"auc": "mine"}'}
    Path(target).unlink()
    cli(*line)
    cli(*line)
    assert Path(target).stat().st_size > 20


def test_the_backbones_own_folder_is_no_place_for_a_run(project, models, cli):
    before = contents(shutil.copytree(models / "siglip", "model"))
    assert "other files" in cli("train", "--stage", "zero-shot", "--out", "model", "--cache", project.cache, status=1)
    assert contents("model") == before


def test_a_copy_that_fails_leaves_the_earlier_one_whole(project, cli):
    line = ["--out", "out", "--cache", project.cache, "--runs", project.runs, "--config", project.config]
    project.train("debias")
    cli("train", "--stage", "zero-shot", *line)
    before = contents("out")
    with files_of_at_most(40_000):
        assert "disk is full" in cli("train", "--stage", "debias", *line, status=1)
    assert contents("out") == before


@pytest.mark.parametrize("name", ["format.json", "fingerprints.json"])
def test_a_folder_of_the_users_is_not_taken_for_a_cache(plain, cli, name):
    Path(name).write_text('["mine"]')
    assert "did not write it" in cli("precompute", "--dataset", plain.table, "--cache", ".", status=1)
    assert Path(name).read_text() == '["mine"]'


@pytest.mark.parametrize("writer", sorted(set(WRITERS) - {"run"}))
def test_an_output_that_the_user_edited_is_kept(project, cli, writer):
    line, target = command(project, writer)
    cli(*line)
    target.write_bytes(edited := b"\n" + target.read_bytes())
    assert "was edited" in cli(*line, status=1)
    assert target.read_bytes() == edited


@pytest.mark.parametrize("writer", ["metrics", "curve", "receipt", "report"])
def test_an_output_that_an_earlier_release_sealed_is_replaced(project, cli, writer):
    line, target = command(project, writer)
    target.parent.mkdir()
    bits = f"{int.from_bytes(hashlib.sha256(writer.encode() + b'[1]').digest()[:12]):096b}"
    target.write_text("[1]" + bits.replace("0", " ").replace("1", "\t") + "\n")
    cli(*line)
    assert not has_seal(target.read_bytes())


def test_a_run_survives_an_editor_that_lays_its_record_out_anew_but_not_a_changed_value(canteen):
    path = shutil.copytree(canteen.train("best"), Path("run")) / "run.json"
    path.write_text(json.dumps(record := json.loads(path.read_text()), indent=4, sort_keys=True))
    assert len(api.Recognizer.load("run").menu) == 4
    path.write_text(json.dumps(record | {"best_epoch": 1}))
    with pytest.raises(api.PipelineError, match="damaged"):
        api.Recognizer.load("run")


def test_one_kind_of_output_does_not_replace_another(project, cli):
    cli(*command(project, "metrics")[0])
    assert "did not write it" in cli(*command(project, "curve")[0], status=1)


def test_an_output_stays_a_link_and_keeps_its_permissions(project, cli):
    line, target = command(project, "metrics")
    target.parent.mkdir()
    target.symlink_to(real := Path("real.json").absolute())
    cli(*line)
    real.chmod(0o600)
    cli(*line)
    assert target.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and "auc" in json.loads(real.read_text())


def test_a_read_only_run_answers_and_says_why_it_cannot_be_changed(canteen, monkeypatch):
    def refuse(path, mode="r", *rest, **options):
        if set(mode) & set("wa+"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return open_(path, mode, *rest, **options)

    recognizer, open_ = api.Recognizer.load(shutil.copytree(canteen.train("best"), "run")), Path.open
    monkeypatch.setattr(Path, "open", refuse)
    recognizer.remove("soup")
    with pytest.raises(api.PipelineError, match=r"Cannot write to \S*run \(Permission denied"):
        recognizer.save()
    assert len(recognizer.predict(canteen.folder / "photos/soup/0.png")[0].top) == 3


def test_it_works_without_a_home_folder(fresh, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/home")
    assert fresh.precompute({"precision": "int8", "views": ["original", "foreground"]}).images == 88
