import errno
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.features import shard
from pipeline.features.cache import Cache, ShardSet
from pipeline.utils.errors import PipelineError


def key(number):
    return f"{number:032x}"


def row(number):
    return np.random.default_rng(number).normal(size=(3, 5)).astype(np.float16)


def write(folder, numbers):
    arrays = {"tokens": np.stack([row(n) for n in numbers]), "flag": np.array(numbers, np.uint8)}
    return shard.write_shard(folder, [key(n) for n in numbers], arrays)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    for numbers in (range(7), range(7, 8), range(5, 20)):
        write(folder, numbers)
    return ShardSet(folder)


@given(st.lists(st.integers(0, 19), min_size=1, max_size=40))
def test_rows_come_back_in_any_order_and_with_repeats(shelf, numbers):
    rows = shelf.rows([key(n) for n in numbers])
    np.testing.assert_array_equal(rows.read("tokens"), [row(n) for n in numbers])
    assert rows[::-1].read("flag").tolist() == numbers[::-1]


def test_a_shard_is_plain_hdf5(tmp_path):
    with h5py.File(write(tmp_path, [3, 1])) as file:
        assert file.attrs["format_version"] == 1
        assert file["keys"][:].astype(str).tolist() == [key(3), key(1)]
        np.testing.assert_array_equal(file["tokens"][1], row(1))


def test_no_damaged_byte_is_ever_read_as_data(tmp_path):
    path = write(tmp_path, [1, 2])
    sound, refused = path.read_bytes(), 0
    start = sound.index(row(1).tobytes())
    for place in [*range(start, start + 60, 7), *range(0, len(sound), 101)]:
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 0x10]) + sound[place + 1 :])
        assert not shard.is_intact(path)
        try:
            found = ShardSet(tmp_path).rows([key(1), key(2)]).read("tokens")
        except PipelineError:
            refused += 1
        else:
            np.testing.assert_array_equal(found, [row(1), row(2)])
    assert refused >= 9


def test_a_shard_cut_short_or_removed_after_it_was_located_is_an_error(tmp_path):
    path = write(tmp_path, [1, 2])
    rows = ShardSet(tmp_path).rows([key(2)])
    os.truncate(path, rows.columns["tokens"].offsets[0] + 4)
    with pytest.raises(PipelineError, match=f"{path.name} is damaged"):
        rows.read("tokens")
    path.unlink()
    with pytest.raises(PipelineError, match="is missing"):
        rows.read("tokens")


def test_small_shards_are_merged_without_losing_a_row(tmp_path):
    for number in range(9):
        write(tmp_path, [number])
    ShardSet(tmp_path).merge_small(shard_size=6)
    merged = ShardSet(tmp_path)
    assert sorted(map(len, merged.contents.values())) == [3, 6]
    np.testing.assert_array_equal(merged.rows([key(n) for n in range(9)]).read("tokens"), [row(n) for n in range(9)])


def test_a_disk_that_fills_at_the_last_moment_leaves_no_shard(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(PipelineError, match="disk is full"):
        write(tmp_path / "shelf", [1])
    assert list((tmp_path / "shelf").iterdir()) == []


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "format.json").write_text('{"format_version": 99}')
    with pytest.raises(PipelineError, match="format version 99"):
        Cache(tmp_path)


def test_the_store_needs_no_torch():
    code = "import sys, pipeline.features.cache, pipeline.features.housekeeping; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
