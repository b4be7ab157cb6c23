import pytest

from benchmarks import support


def test_a_killed_command_is_no_result():
    with pytest.raises(RuntimeError, match="status -9"):
        support.command(python=["-c", "import os; os.kill(os.getpid(), 9)"])
