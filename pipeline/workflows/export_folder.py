"""An export's folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.serving.exported import DESCRIPTION, GRAPH, KEY, Description, is_our_graph, read_graph
from pipeline.utils.checksums import check_overwrite, is_cut_short, refuse_to_replace, with_checksum
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import UNFINISHED, locked, write_files


def check_graph_overwrite(path: Path) -> None:
    if not (path.is_file() and is_our_graph(path)):
        refuse_to_replace(path)


def check_export_folder(out: Path) -> None:
    check_graph_overwrite(out / GRAPH)
    # Beside a graph of ours, which holds all of it, a description that was cut short is ours too.
    if not (is_cut_short(out / DESCRIPTION, b'{\n  "format_version"') and (out / GRAPH).exists()):
        check_overwrite(out / DESCRIPTION, "description")


def describe(graph: bytes) -> Description:
    import onnx  # It takes half of a night on which nothing has changed.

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


def menu_digest(changes: Sequence[str]) -> str:
    """From the ids of a menu's changes."""
    return digest_value(list(changes))


def publish(out: Path, graph: bytes, description: Description) -> None:
    """The graph holds its own description. The copy beside it goes first, so it is never another graph's."""
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        for left in out.glob(UNFINISHED):
            left.unlink()
        write_files({out / GRAPH: graph, out / DESCRIPTION: description_bytes(description)}, stale=[out / DESCRIPTION])
