from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@common.dataset_options
@common.model_options
@common.settings_options
@common.cache_option
@common.json_option
def review(cache: Path, as_json: bool, **flags: Any) -> None:
    """List near-duplicate photos and doubtful labels, from the cache."""
    settings = common.gather(**flags)
    from pipeline.workflows.review import review

    found, lines = review(cache, settings), []
    for group in found.duplicates:
        across = len({found.splits[image] for image in group}) > 1
        lines += [
            f"Near-duplicates{', across splits' if across else ''}:",
            *(f"  {found.splits[i]:5}  {i}" for i in group),
        ]
    if found.doubtful:
        rows = [(doubt.image, doubt.label, doubt.suggested) for doubt in found.doubtful]
        lines.append(common.columns([("Doubtful labels:", "labelled", "looks like"), *rows]))
    lines.append(f"{len(found.duplicates)} groups of near-duplicates, {len(found.doubtful)} doubtful labels.")
    common.emit(
        {"duplicates": found.duplicates, "doubtful": list(map(asdict, found.doubtful))}, as_json, "\n".join(lines)
    )
