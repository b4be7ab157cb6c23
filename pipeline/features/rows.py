"""Random access to rows that are spread over shards."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline.features.shard import HDF5_ERRORS, Column, checksum, read_columns
from pipeline.utils.errors import PipelineError

REPAIR = "Run `pipeline cache verify`, then `pipeline precompute` to rebuild what it names."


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
