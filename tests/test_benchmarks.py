import json
import re
import runpy

import pytest

from benchmarks import support
from tests.conftest import REPOSITORY


def test_a_killed_command_is_no_result():
    with pytest.raises(RuntimeError, match="status -9"):
        support.command(python=["-c", "import os; os.kill(os.getpid(), 9)"])


@pytest.mark.parametrize(
    ("line", "figure"),
    [
        ("best.py --stages zero-shot --no-ablations", "zero-shot"),
        ("best.py --redraws 1", "without text"),
        ("trials.py closed-form seed=1", "seed=1"),
        ("held_out.py", "epoch 1"),
        ("views.py", "patches under the mask"),
        ("batches.py {run}", "long tail: transductive"),
        ("batches.py {run} --shortlists 8", "shortlist of 1: % changed"),
    ],
)
def test_the_scripts_that_reach_inside_the_package_still_run(project, line, figure, monkeypatch, capsys, caplog):
    script, *words = (word.format(run=project.train("debias")) if "{" in word else word for word in line.split())
    caplog.set_level("INFO", "pipeline")  # So that the level which a script sets is undone.
    monkeypatch.syspath_prepend(folder := REPOSITORY / "benchmarks")
    monkeypatch.setattr("sys.argv", [script, *words, "--cache", str(project.cache), "--json"])
    runpy.run_path(str(folder / script), run_name="__main__")
    assert re.search(r"\d\.\d", str(json.loads(capsys.readouterr().out)[figure]))
