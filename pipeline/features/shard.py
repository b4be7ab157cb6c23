"""A shard is one immutable HDF5 file of rows, named after its own checksum. `Rows` reads rows across shards."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np
import xxhash

from pipeline.utils.digests import digest_file
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import draft, publish

FORMAT_VERSION = 1
SHARD_NAME = "[0-9a-f]" * 32 + ".h5"

# What h5py raises depends on which byte of a file is wrong.
HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)

REPAIR = "Run `pipeline cache verify`, then `pipeline precompute` to rebuild what it names."


def checksum(row: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(row.data)


def write_shard(folder: Path, keys: Sequence[str], arrays: Mapping[str, np.ndarray]) -> Path:
    """Write row i of each array under `keys[i]`. The shard appears whole or not at all."""
    with draft(folder) as file:
        # Through a Python file, a full disk is an ordinary OSError and HDF5 takes no lock of its own.
        with h5py.File(file, "w") as shard:
            shard.attrs["format_version"] = FORMAT_VERSION
            shard["keys"] = np.array(keys, dtype="S32")
            for name, array in arrays.items():
                shard[name] = array
                rows = np.ascontiguousarray(array).reshape(len(keys), -1)
                shard[f"checksums/{name}"] = np.array([checksum(row) for row in rows], dtype=np.uint64)
        file.flush()
        path = folder / f"{digest_file(file.name)}.h5"
        publish(file, path)
    _marker(path).unlink(missing_ok=True)
    return path


@dataclass(frozen=True)
class Column:
    """Where the rows of one array lie on disk."""

    dtype: np.dtype
    shape: tuple[int, ...]
    offsets: np.ndarray
    checksums: np.ndarray

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * int(np.prod(self.shape))


def read_keys(path: Path) -> list[str] | None:
    """The keys of a shard, or None if it is known to be damaged or does not open."""
    if _marker(path).exists():
        return None
    try:
        with h5py.File(path, "r", locking=False) as shard:
            return shard["keys"][:].astype(str).tolist()
    except PermissionError:
        raise
    except HDF5_ERRORS:
        return None


def read_columns(path: Path) -> dict[str, Column]:
    with h5py.File(path, "r", locking=False) as shard:
        columns = {}
        for name, checksums in shard["checksums"].items():
            array = shard[name]
            offsets = array.id.get_offset() + np.arange(len(array)) * (array.nbytes // len(array))
            columns[name] = Column(array.dtype, array.shape[1:], offsets, checksums[:])
        return columns


def is_intact(path: Path) -> bool:
    return digest_file(path) == path.stem


def mark(path: Path, damaged: bool) -> None:
    """Record a verdict beside the shard, so that later commands need not read all of it to know."""
    if damaged:
        _marker(path).touch()
    else:
        _marker(path).unlink(missing_ok=True)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    mark(path, damaged=False)


def _marker(path: Path) -> Path:
    return path.with_suffix(".damaged")


@dataclass(frozen=True)
class Rows:
    """The addresses of some rows, in a caller's order. Small enough to send to a worker; holds no open file.

    Arrays are contiguous in their shards, so a row is one positioned read. That is as quick as a memory map, lets
    other threads run, and leaves the process's memory flat however large the cache is.
    """

    paths: np.ndarray
    columns: dict[str, Column]

    @classmethod
    def at(cls, places: Sequence[tuple[Path, int]]) -> "Rows":
        """From each row's shard and position in it."""
        members: dict[Path, list[int]] = {}
        for index, (path, _) in enumerate(places):
            members.setdefault(path, []).append(index)
        positions = np.array([position for _, position in places])
        paths = np.empty(len(places), dtype=object)
        columns: dict[str, Column] = {}
        for path, indices in members.items():
            paths[indices] = str(path)
            try:
                found = read_columns(path)
                columns = columns or {
                    name: replace(column, offsets=np.zeros(len(places), int), checksums=np.zeros(len(places), "u8"))
                    for name, column in found.items()
                }
                for name, column in columns.items():
                    column.offsets[indices] = found[name].offsets[positions[indices]]
                    column.checksums[indices] = found[name].checksums[positions[indices]]
            except (*HDF5_ERRORS, IndexError) as error:
                raise PipelineError(f"The shard {path} is damaged. {REPAIR}") from error
        return cls(paths, columns)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: np.ndarray | slice | list[int]) -> "Rows":
        columns = {
            name: replace(column, offsets=column.offsets[indices], checksums=column.checksums[indices])
            for name, column in self.columns.items()
        }
        return Rows(self.paths[indices], columns)

    def read(self, name: str, out: np.ndarray | None = None) -> np.ndarray:
        """These rows of one array, each checked against its checksum."""
        column = self.columns[name]
        if out is None:
            out = np.empty((len(self), *column.shape), column.dtype)
        flat = out.reshape(len(self), int(np.prod(column.shape)))
        for row, path, offset, expected in zip(flat, self.paths, column.offsets.tolist(), column.checksums.tolist()):
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError as error:
                raise PipelineError(f"The shard {path} is missing. {REPAIR}") from error
            try:
                size = os.preadv(descriptor, [row.data], offset)
            finally:
                os.close(descriptor)
            if size != row.nbytes or checksum(row) != expected:
                raise PipelineError(f"The shard {path} is damaged. {REPAIR}")
        return out

    def read_all(self) -> dict[str, np.ndarray]:
        return {name: self.read(name) for name in self.columns}
