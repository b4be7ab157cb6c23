"""What this process may use, where its project lies, and how our own commands and workers set it up."""

import atexit
import ctypes
import gc
import math
import os
import platform
import warnings
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """How many cores' worth of time there is. A container sees all the machine's, and may use only its quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    own = Path("/")
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip())
    versions = [[CGROUPS / "cpu/cpu.cfs_quota_us", CGROUPS / "cpu/cpu.cfs_period_us"], [CGROUPS / "cpu.max"]]
    for files in (*versions, *([Path(f"{CGROUPS}{group}/cpu.max")] for group in (own, *own.parents))):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for path in files for word in path.read_text().split())
            counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def set_up_process(keep_memory: bool = True) -> None:
    atexit.register(gc.freeze)  # Taking torch's objects apart at exit costs most of a second.
    if cores() < (os.cpu_count() or 1):  # torch reads this when it is imported.
        os.environ.setdefault("OMP_NUM_THREADS", str(cores()))
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")  # numpy's and scipy's threads would spin against torch's.
    # Pillow warns of broken metadata, which we ignore, and of large pictures, for which we have a limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if keep_memory and platform.libc_ver()[0] == "glibc":
        # glibc returns each large block to the system, and the page faults then cost a sixth of a forward pass.
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, value in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)


def in_project(path: Path | str) -> Path:
    """A path as the user means it.

    `dvc exp run --temp` and `--queue` work in a copy of the project that lacks all that git ignores. There, a relative
    path stands for the project's own, so that experiments share its photos, cache and runs.
    """
    path, root = Path(os.path.expanduser(path)), os.environ.get("DVC_ROOT")
    copies = Path(root or ".").resolve() / ".dvc/tmp/exps"
    if not (root and Path.cwd().is_relative_to(copies)):
        return path
    copy = next(folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".dvc").is_dir())
    return root / Path.cwd().relative_to(copy) / path
