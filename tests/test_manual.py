"""The manual against the code."""

import re
import shutil
from pathlib import Path

import click
import pytest
import yaml

from pipeline.cli import main
from pipeline.config import Config
from pipeline.methods.registry import sections
from tests.conftest import REPOSITORY

PAGES = [REPOSITORY / name for name in ("README.md", "CHANGELOG.md", "cache/README.md")]
PAGES += sorted((REPOSITORY / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def tables(first_heading):
    """The reference's tables whose first column has that heading, as the headings and the rows."""
    for table in re.findall(r"(?:^\|.*\n)+", prose(REPOSITORY / "docs/reference.md"), re.MULTILINE):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        if headings[0] == first_heading:
            yield headings, rows


def flags_of(command, words=()):
    if not isinstance(command, click.Group):
        return {" ".join(words): {option.opts[0] for option in command.params if isinstance(option, click.Option)}}
    return {
        line: flags for name, each in command.commands.items() for line, flags in flags_of(each, (*words, name)).items()
    }


def test_the_reference_has_every_command_with_exactly_its_flags():
    ((_, groups),), ((_, rows),) = tables("these flags"), tables("command")
    documented = {}
    for commands, _, flags in rows:
        for short, whole in groups:
            flags = flags.replace(short, whole)
        documented |= {command: set(quoted(flags)) for command in quoted(commands)}
    assert documented == flags_of(main)


def test_the_reference_has_every_setting_with_its_default():
    defaults = {}
    for name, value in (Config().model_dump() | {kind.key: kind().model_dump() for kind in sections()}).items():
        defaults |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    documented, in_words = {}, set()
    for _, rows in tables("key"):
        for keys, values, _ in rows:
            if quoted(values):
                documented |= dict(zip(quoted(keys), map(yaml.safe_load, quoted(values)), strict=True))
            else:
                in_words |= set(quoted(keys))
    (((_, *keys), rows),) = tables("section")
    for section, *values in rows:
        for key, value in zip(keys, values, strict=True):
            documented[f"{section}.{key}".replace("`", "")] = None if value == "null" else float(value)
    assert in_words == {"best.ingredients"}
    assert documented == {key: value for key, value in defaults.items() if key not in in_words}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    assert links
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_modules_that_the_architecture_names_exist():
    paths = [name for name in quoted(prose(REPOSITORY / "docs/contributing.md")) if re.fullmatch(r"\w+/.*\.py", name)]
    missing = [
        path for path in paths if not any((root / path).exists() for root in (REPOSITORY / "pipeline", REPOSITORY))
    ]
    assert paths and not missing


def test_the_page_on_ones_own_method_works_word_for_word(fresh, cli, models):
    """Only the backbone is a small one."""
    shutil.copytree(REPOSITORY / "examples", "examples")
    scope = {}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", (REPOSITORY / "docs/your-method.md").read_text(), re.DOTALL):
        if kind == "yaml":
            Path("tables.yaml").write_text(block)
        elif kind == "python":
            exec(block, scope)
        for line in block.splitlines() if kind == "sh" else ():
            program, *words = line.replace("siglip-b16", str(models / "siglip")).split()
            {"pipeline": cli, "cp": shutil.copy}[program](*words)
    assert re.search(r"^ours & .*\d\.\d", Path("results/paper/main.tex").read_text(), re.MULTILINE)
    assert len(scope["tokens"]) == len(scope["pair"]) == 32
