"""Refuse a job that the disk cannot hold, before it starts."""

import logging
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.config import Config
from pipeline.encoders.description import Backbone
from pipeline.features.cache import size_text
from pipeline.features.plan import make_plan
from pipeline.features.tasks import Task
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

MARGIN = 1.02
SMALLER = ((None, "int8"), (8, "float16"), (4, "float16"), (4, "int8"), (2, "int8"), (1, "int8"))


def check_space(folder: Path, tasks: Sequence[Task], config: Config, backbone: Backbone) -> None:
    rows = Counter[str]()
    for task in tasks:
        rows.update(dict.fromkeys((extractor.name for extractor in task.extractors), len(task.photos)))
    needed = MARGIN * sum(extractor.row_bytes * len(task.photos) for task in tasks for extractor in task.extractors)
    free = shutil.disk_usage(folder).free
    log.info("This adds about %s to the cache; %s is free", size_text(needed), size_text(free))
    if needed <= free:
        return
    options = []
    for grid, dtype in SMALLER:
        if (grid or 0) <= backbone.grid:
            plan = make_plan(config.having({"tokens": {"grid": grid, "dtype": dtype}}), backbone, config.precision)
            size = MARGIN * sum(plan[name].row_bytes * count for name, count in rows.items())
            if size <= free:
                options.append(
                    f"\n  --set tokens.grid={grid or 'null'} --set tokens.dtype={dtype}  ({size_text(size)})"
                )
    advice = "These settings would fit:" + "".join(options) if options else "No tokens.grid or tokens.dtype would fit."
    raise PipelineError(
        f"The cache needs {size_text(needed)} more, but {folder} has {size_text(free)} free. {advice}\n"
        "Fewer --views, `pipeline cache prune`, or --cache on another disk also help."
    )
