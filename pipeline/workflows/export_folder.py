"""An export's folder. At every moment its files are all the old model's or all the new one's."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import onnx

from pipeline.serving.exported import DESCRIPTION, GRAPH, KEY, Description, is_our_graph, read_graph
from pipeline.utils.checksums import check_overwrite, refuse_to_replace, with_checksum
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import locked, write_files

SWAP = ".pipeline-swap"


def check_graph_overwrite(path: Path) -> None:
    if not (path.is_file() and is_our_graph(path)):
        refuse_to_replace(path)


def check_export_folder(out: Path) -> None:
    check_graph_overwrite(out / GRAPH)
    # Beside a graph of ours, which holds all of it, a description that was cut short is ours too.
    if not (_is_cut_short(out / DESCRIPTION) and (out / GRAPH).exists()):
        check_overwrite(out / DESCRIPTION, "description")


def _is_cut_short(path: Path) -> bool:
    return (
        path.is_file()
        and (text := path.read_bytes()).startswith(b'{\n  "format_version"')
        and not text.rstrip().endswith(b"}")
    )


def describe(graph: bytes) -> Description:
    return Description.parse(
        next(each.value for each in onnx.load_from_string(graph).metadata_props if each.key == KEY)
    )


def live_graph(out: Path, name: str = GRAPH) -> bytes | None:
    """None if it is missing or damaged."""
    with suppress(PipelineError):
        return read_graph(out / name)
    return None


def description_bytes(description: Description) -> bytes:
    return with_checksum(description.model_dump(exclude_none=True))


def publish(out: Path, graph: bytes, description: Description, beside: Mapping[str, bytes] | None = None) -> None:
    """The files `beside` the export change at the same moment."""
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        try:
            _settle(out)
            _swap(out, {DESCRIPTION: description_bytes(description), GRAPH: graph, **(beside or {})})
        finally:
            _settle(out)


def _swap(out: Path, contents: Mapping[str, bytes]) -> None:
    """Files cannot be renamed together. So for a moment all are links through one, which is then turned."""
    if any((out / name).is_symlink() for name in contents):  # The user's own links stay.
        return write_files({out / name: content for name, content in contents.items()})
    swap = out / SWAP
    write_files({swap / "new" / name: content for name, content in contents.items()})
    try:
        (swap / "old").mkdir()
        for name in (name for name in contents if (out / name).exists()):
            shutil.copymode(out / name, swap / "new" / name)
            os.link(out / name, swap / "old" / name)
        _point(swap / "now", "old", swap)
    except OSError:  # This file system has no links. The service reads only the graph, and that is whole.
        for name in contents:
            os.replace(swap / "new" / name, out / name)
        return None
    for name in contents:
        _point(out / name, f"{SWAP}/now/{name}", swap)
    return _point(swap / "now", "new", swap)


def _point(path: Path, target: str, swap: Path) -> None:
    (swap / "link").symlink_to(target)
    os.replace(swap / "link", path)


def _settle(out: Path) -> None:
    """Turn those links back into plain files, wherever a swap has stopped."""
    for path in out.iterdir():
        if path.is_symlink() and os.readlink(path).startswith(SWAP):
            if path.exists():
                os.replace(path.resolve(), path)
            else:
                path.unlink()
    shutil.rmtree(out / SWAP, ignore_errors=True)
