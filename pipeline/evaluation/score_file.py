"""Score a .npz file without holding its matrix."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from pipeline.errors import PipelineError, first_line
from pipeline.evaluation.metrics import BLOCK_CELLS, Metrics, score, score_blocks

ARRAYS = ("scores", "truth", "pairs", "seen")


def score_file(path: Path, exact: bool = False) -> Metrics:
    try:
        with zipfile.ZipFile(path) as archive:
            if absent := [name for name in ARRAYS if f"{name}.npy" not in archive.namelist()]:
                raise PipelineError(f"{path} lacks the arrays {', '.join(absent)}; it needs {', '.join(ARRAYS)}.")
            truth, pairs, seen = (
                npy.read_array(archive.open(f"{name}.npy"), allow_pickle=False) for name in ARRAYS[1:]
            )
            file = archive.open("scores.npy")
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, by_columns, dtype = read_header(file)
            if by_columns:
                return score(
                    npy.read_array(archive.open("scores.npy"), allow_pickle=False), truth, pairs, seen, exact=exact
                )
            width = max(1, shape[-1]) if shape else 1
            size = max(1, BLOCK_CELLS // width) * width * dtype.itemsize
            blocks = (np.frombuffer(data, dtype).reshape(-1, width) for data in iter(lambda: file.read(size), b""))
            return score_blocks(blocks, shape, dtype, truth, pairs, seen, exact)
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise PipelineError(f"{path} is not a .npz file of plain arrays: {first_line(error)}") from error
