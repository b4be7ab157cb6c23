"""Read settings from YAML files and from `key=value` assignments."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pipeline.config import Settings, merge
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import read_text

MOST_BYTES, MOST_VALUES, DEEPEST = 100_000, 10_000, 20


def read_settings(files: Sequence[Path] = (), assignments: Sequence[str] = ()) -> Settings:
    """What the files and then the assignments set."""
    layers = list(map(read_yaml, files))
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise PipelineError(f"--set {assignment}: write it as key=value, for example fusion.alpha=0.4.")
        layers.append({key.strip(): _parse(value, f"--set {assignment[:80]}")})
    return merge(*layers)


def read_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MOST_BYTES:
        raise PipelineError(f"{path} is past the limit of {MOST_BYTES:,} bytes for a settings file.")
    if not isinstance(values := _parse(read_text(path), str(path)) or {}, dict):
        raise PipelineError(f"{path} must hold 'key: value' lines.")
    return values


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
        return super().construct_mapping(node, deep)


# A folder named 2026-03-01 is a name, not a date.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def _parse(text: str, source: str) -> Any:
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise PipelineError(f"{source} does not hold 'key: value' settings: {' '.join(str(error).split())}") from error


def _check_size(text: str) -> None:
    """Measure the document as it would be with its aliases written out, without writing them out."""
    named: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int]] = []
    total, deepest = 0, [0]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            named.pop(event.anchor, None)
            opened.append((event.anchor, total))
            deepest.append(len(opened))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), reached = opened.pop(), deepest.pop()
            named[anchor], deepest[-1] = (total - before, reached - len(opened)), max(deepest[-1], reached)
        elif isinstance(event, yaml.ScalarEvent):
            named[event.anchor] = 1, 0
            total += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in named:
                raise ValueError(f"the alias *{event.anchor} refers to itself, or to nothing")
            size, depth = named[event.anchor]
            total, deepest[-1] = total + size, max(deepest[-1], len(opened) + depth)
        if total > MOST_VALUES or deepest[-1] > DEEPEST:
            raise ValueError(f"it is past the limit of {MOST_VALUES:,} values, nested {DEEPEST} deep")
