"""Atomic writes and locks."""

import atexit
import errno
import fcntl
import json
import logging
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from pipeline.utils.errors import PipelineError, ReadOnly, Unwritable

log = logging.getLogger(__name__)

UNFINISHED = ".pipeline-*.tmp"
LFS_POINTER = b"version https://git-lfs"
"""How a file begins that git has not fetched."""


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Explain a full disk, or one that may not be written."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Unwritable(
                f"The disk is full: cannot write to {folder} ({error.strerror}). Finished work is intact. "
                "Free some space and run the same command again."
            ) from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise ReadOnly(
                f"Cannot write to {folder} ({error.strerror}), so nothing changed. Make it writable, or use a copy."
            ) from error
        raise


@contextmanager
def draft(folder: Path) -> Iterator[IO[bytes]]:
    """A temporary file in `folder`. It disappears on exit unless `publish` gave it a name."""
    path = folder / UNFINISHED.replace("*", uuid.uuid4().hex)
    try:
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with path.open("w+b") as file:
                yield file
    finally:
        with suppress(OSError):
            path.unlink()


def publish(file: IO[bytes], path: Path) -> None:
    """Give a draft its final name, once its bytes are on the disk."""
    file.flush()
    os.fsync(file.fileno())
    os.replace(file.name, path)


def write_files(contents: Mapping[Path, bytes], stale: Iterable[Path] = ()) -> None:
    """Replace files together. None is renamed until all are on the disk, so a failed write changes nothing.

    A link is followed, and a file keeps its permissions. The `stale` ones are deleted before the first is renamed.
    """
    contents = {_place_of(path): content for path, content in contents.items()}
    with ExitStack() as stack:
        drafts = {path: stack.enter_context(draft(path.parent)) for path in contents}
        for path, file in drafts.items():
            with suppress(OSError):
                if not path.is_symlink():
                    shutil.copymode(path, file.name)
            file.write(contents[path])
            file.flush()
            os.fsync(file.fileno())
        for path in stale:
            _place_of(path).unlink(missing_ok=True)
        for path, file in drafts.items():
            os.replace(file.name, path)


def _place_of(path: Path) -> Path:
    """Where a link leads. If that file is read-only, as those in DVC's cache are, it is the link itself."""
    with suppress(FileNotFoundError):
        if path.is_symlink() and not path.stat().st_mode & stat.S_IWUSR:
            return Path(os.path.realpath(path.parent), path.name)
    return Path(os.path.realpath(path))


def write_bytes(path: Path, content: bytes) -> None:
    write_files({path: content})


def json_bytes(value: Any, indent: int | None = 2) -> bytes:
    return (json.dumps(value, indent=indent) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json_bytes(value))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path} is not valid JSON: {error}.") from error


def read_text(path: Path) -> str:
    try:
        if (text := path.read_text(encoding="utf-8-sig")).startswith(LFS_POINTER.decode()):
            raise PipelineError(f"{path} is a Git LFS pointer: run `git lfs pull`.")
        return text
    except UnicodeDecodeError as error:
        raise PipelineError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it with the UTF-8 encoding; "
            "spreadsheets call that 'CSV UTF-8'."
        ) from error


def try_lock(file: IO[Any] | int, shared: bool = False) -> bool:
    """Lock an open file if nobody stands in the way. Closing it, or dying, releases the lock."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Reading without a lock is safe, since every row is checked. Writing is safe only for one command at a time.
        if not shared and not os.environ.get("PIPELINE_NO_LOCKS"):
            raise PipelineError(
                f"Cannot take a lock ({error.strerror}): the file system has no flock. Put --cache and --runs "
                "on another disk, or set PIPELINE_NO_LOCKS=1 and run one command at a time."
            ) from error
    return True


@contextmanager
def locked(path: Path, shared: bool = False) -> Iterator[None]:
    """Hold a lock on a file or a folder, waiting for it if need be. A shared lock needs no write access."""
    with ExitStack() as stack:
        if path.is_dir():
            stack.callback(os.close, file := os.open(path, os.O_RDONLY))
        else:
            with writing_to(path.parent):
                is_read_only = shared or (
                    path.exists() and not os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
                )
                file = stack.enter_context(path.open("rb" if is_read_only else "ab")).fileno()
        if not try_lock(file, shared):
            log.info("Waiting for another command that is using %s", path.parent)
            fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def user_cache() -> Path:
    """Where things are kept that belong to no project, and that can be made again. A container may have no home."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "pipeline")
    with suppress(OSError):
        if folder.is_absolute():
            folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else _for_this_process()


@cache
def _for_this_process() -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="pipeline-"), ignore_errors=True)
    return Path(folder)
