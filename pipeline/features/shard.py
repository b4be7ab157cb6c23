"""One immutable HDF5 file of rows, named after its own checksum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import xxhash

from pipeline.utils.digests import digest_file
from pipeline.utils.files import draft, publish

FORMAT_VERSION = 1
SHARD_NAME = "[0-9a-f]" * 32 + ".h5"

# What h5py raises depends on which byte of a file is wrong.
HDF5_ERRORS = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)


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
