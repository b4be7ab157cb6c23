"""Settings for a whole process. Only our own commands and workers apply them: a library leaves its caller's alone."""

import atexit
import ctypes
import gc
import platform
import warnings


def take_over_process(keep_memory: bool = True) -> None:
    atexit.register(gc.freeze)  # Taking torch's objects apart at exit costs most of a second.
    # Pillow warns of broken metadata, which we ignore, and of large pictures, for which we have a limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if keep_memory and platform.libc_ver()[0] == "glibc":
        # glibc returns each large block to the system, and the page faults then cost a sixth of a forward pass.
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, value in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)
