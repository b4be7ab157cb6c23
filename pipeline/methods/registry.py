"""The methods that `--stage` names: ours, and those in a user's own files. Importing this needs no torch.

An outside method's stage is `FILE.py:Class@digest`, with a digest of its source. A run holds only that name. Where the
source lies is noted in the user's own cache when their command names it, so opening a run never runs a stranger's code.
"""

import ast
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pipeline.utils.errors import PipelineError, choose
from pipeline.utils.files import read_json, read_text, user_cache, write_json

if TYPE_CHECKING:
    from pipeline.config import Section
    from pipeline.methods.base import Method

STAGES = {
    "zero-shot": "salientfusion.stages:ZeroShot",
    "prompts": "salientfusion.stages:PromptStage",
    "fusion": "salientfusion.stages:FusionStage",
    "debias": "salientfusion.stages:DebiasStage",
    "joint": "salientfusion.stages:Joint",
    "hdaoe": "hdaoe.model:HdaOe",
    "coop": "salientfusion.stages:CoOp",
    "csp": "salientfusion.stages:Csp",
    "troika": "salientfusion.stages:Troika",
    "tail": "salientfusion.stages:Tail",
    "best": "best.blend:Best",
    "locate": "locate.model:Locate",
    "closed-form": "closed_form:ClosedForm",
}


OUTSIDE = re.compile(r"[^:/]+:\w+@[0-9a-f]{10}")
FOLDER = Path(__file__).parent
RELEASED = FOLDER / "released.json"
"""The digest of each of our methods' files. `make released` writes it."""
_imported: "dict[str, type[Method]]" = {}
imported_files: set[str] = set()
"""The user's own files that have been run."""


def resolve_stage(given: str) -> str:
    """The stage that a user's command names. An outside method is imported, and may be again from now on."""
    if given in STAGES or OUTSIDE.fullmatch(given):
        return given
    if ":" not in given:
        raise PipelineError(f"Unknown stage {given!r}. Choose from: {', '.join(STAGES)}, or name FILE.py:Class.")
    source, _, name = given.rpartition(":")
    if source.endswith(".py"):
        path = Path(source).expanduser().resolve()
        root, module = path.parent, path.stem
    else:
        (root, path), module = _find_module(source), source
    if not (path.is_file() and name.isidentifier()):
        raise PipelineError(f"--stage {given}: there is no such file or class. Write it as mine.py:Mine.")
    if (path.parent / "run.json").exists():
        raise PipelineError(f"{path} lies in a run folder, and no code is run from there. Read it, and move it out.")
    stage = f"{Path(source).name}:{name}@{_source_digest(path, root)}"
    _import(stage, path, root, module)
    write_json(_note_of(stage), {"format_version": 1, "path": str(path), "root": str(root), "module": module})
    return stage


def stage_name(stage: str) -> str:
    """Without the digest of an outside method's source."""
    return stage.partition("@")[0]


def method_class(stage: str) -> "type[Method]":
    if not OUTSIDE.fullmatch(stage):
        module, name = choose("stage", stage, STAGES).split(":")
        return getattr(import_module(f"{__package__}.{module}"), name)
    if not _note_of(stage).is_file():
        raise PipelineError(
            f"This run was trained with {stage_name(stage)}, as it then was, and no command of yours has named that. "
            f"If you trust your copy and it is the same, add --stage {stage_name(stage)}."
        )
    note = read_json(_note_of(stage))
    path, root = Path(note["path"]), Path(note["root"])
    if not (path.is_file() and stage.endswith(_source_digest(path, root))):
        raise PipelineError(
            f"{path} has been changed or moved since this run was trained, so the weights may not fit the code. "
            "Put it back as it was, or train again."
        )
    return _imported.get(stage) or _import(stage, path, root, note["module"])


def _digest(value: Any) -> str:
    """Not `utils.digests`, since the service imports this module and is installed without xxhash."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _note_of(stage: str) -> Path:
    return user_cache() / "methods" / f"{_digest(stage)}.json"


def _find_module(name: str) -> tuple[Path, Path]:
    """The folder that a module is imported from, and its file. The working directory comes first."""
    if path := _file_of(name, root := Path.cwd()):
        return root, path
    top = find_spec(first) if (first := name.partition(".")[0]).isidentifier() else None
    for place in (top.submodule_search_locations or [top.origin or ""]) if top else ():
        if path := _file_of(name, root := Path(place).parent):
            return root, path
    raise PipelineError(f"There is no module {name}. For a file, write --stage {name}.py:Class.")


def _file_of(module: str, root: Path) -> Path | None:
    base = root.joinpath(*module.split("."))
    return next((path for path in (Path(f"{base}.py"), base / "__init__.py") if path.is_file()), None)


def _source_files(path: Path, root: Path, within: Path) -> dict[Path, str]:
    """A file and all below `within` that it imports from `root`, each with its text."""
    found, waiting = dict[Path, str](), [path]
    for file in waiting:
        found[file] = read_text(file)
        for node in ast.walk(ast.parse(found[file], str(file))):
            base, names = root, [each.name for each in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                base = file.parents[node.level - 1] if node.level else root
                names = [node.module or "__init__", *(f"{node.module or ''}.{each.name}" for each in node.names)]
            files = filter(None, (_file_of(name, base) for name in names))
            waiting += sorted({each for each in files if each.is_relative_to(within)} - set(waiting))
    return found


def _own_files(path: Path, root: Path) -> dict[Path, str]:
    top = root / path.relative_to(root).parts[0]
    files = _source_files(path, root, top if root.name.endswith("-packages") else root)
    return {file: text for file, text in files.items() if file == path or not file.is_relative_to(FOLDER.parent)}


def _source_digest(path: Path, root: Path) -> str:
    return _digest(list(_own_files(path, root).values()))[:10]


def _import(stage: str, path: Path, root: Path, name: str) -> "type[Method]":
    """From the text as it now is, even if this process has imported an earlier one."""
    from pipeline.methods.base import Method

    if stage not in _imported:
        imported_files.update(files := set(map(str, _own_files(path, root))))
        for stale in [
            key for key, each in sys.modules.items() if getattr(each, "__dict__", {}).get("__file__") in files
        ]:
            if stale != "__main__":
                del sys.modules[stale]
        sys.path += [] if str(root) in sys.path else [str(root)]
        module = ModuleType(f"{name}_{stage[-10:]}")
        sys.modules[module.__name__] = module
        module.__file__, module.__package__ = str(path), name if path.stem == "__init__" else name.rpartition(".")[0]
        exec(compile(read_text(path), str(path), "exec"), vars(module))
        kind = getattr(module, stage_name(stage).rpartition(":")[2], None)
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise PipelineError(
                f"--stage {stage_name(stage)}: {path} has no such class that extends pipeline.api.Method."
            )
        if lacking := sorted(kind.__abstractmethods__):
            raise PipelineError(f"{stage_name(stage)} must define {', '.join(lacking)}.")
        _imported[stage] = kind
    return _imported[stage]


def file_digests() -> dict[str, str]:
    files = (path for path in sorted(FOLDER.rglob("*.py")) if path != Path(__file__))
    return {str(path.relative_to(FOLDER)): _digest(read_text(path))[:16] for path in files}


@cache
def _edited_files() -> dict[str, str]:
    released = json.loads(RELEASED.read_bytes())
    return {name: digest for name, digest in file_digests().items() if released.get(name) != digest}


def source_edits(stage: str) -> str:
    """A digest of how the package's files behind a method differ from the release. It is empty if they do not."""
    if not _edited_files():
        return ""
    modules = {"pipeline.methods.loop", *(each.__module__ for each in method_class(stage).__mro__)}
    ours = (_file_of(name, FOLDER.parents[1]) for name in modules if name.startswith(f"{__package__}."))
    used = {file for path in ours if path for file in _source_files(path, FOLDER.parents[1], FOLDER)}
    edits = {name: digest for name, digest in _edited_files().items() if FOLDER / name in used}
    return _digest(edits) if edits else ""


def sections() -> "Iterator[type[Section]]":
    """Those of outside methods and `settings.py` come first, so ours are imported only if they declare their own."""
    from pipeline.config import Section

    latest = {section.key: section for kind in _imported.values() for section in kind.sections}
    yield from latest.values()
    for module in ("settings", *(path.partition(":")[0] for path in STAGES.values())):
        for value in vars(import_module(f"{__package__}.{module}")).values():
            if isinstance(value, type) and issubclass(value, Section) and "key" in vars(value):
                yield value


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse an unknown key or a bad value, whichever method it is meant for."""
    from pipeline.config import Config, build

    config = build(settings)
    unchecked, valid = set(config.model_extra or ()), list(Config.model_fields)
    for section in sections() if unchecked else ():
        config.section(section)
        valid.append(section.key)
        if unchecked <= set(valid):
            return
    if unchecked:
        key = min(unchecked - set(valid))
        raise PipelineError(
            f"Bad setting {key[:80]}: there is no such key. Valid keys: {', '.join(dict.fromkeys(valid))}."
        )
