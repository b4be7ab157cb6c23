"""The command line. Each command imports what it needs when it runs, so `--help` is instant."""

import logging
import tempfile
import traceback
from typing import Any

import click

from pipeline.cli import daily, datasets, predict, research
from pipeline.cli.common import printable
from pipeline.methods.registry import imported_files
from pipeline.utils.errors import PipelineError
from pipeline.utils.process import set_up_process
from pipeline.utils.version import VERSION


class Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(("Warning: " if record.levelno > logging.INFO else "") + record.getMessage()), err=True)


class Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        log = logging.getLogger("pipeline")
        log.handlers, log.propagate = [Stderr()], False
        log.setLevel(logging.INFO)
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (PipelineError, OSError, ModuleNotFoundError) as error:
            files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
            if files & imported_files and not isinstance(error, PipelineError):
                raise  # It is the user's own code that failed.
            message = str(error) or type(error).__name__
            if isinstance(error, ModuleNotFoundError):
                extra = "'.[serve]'" if context.invoked_subcommand == "serve" else "."
                message = f"{error.name} is not installed. In a clone, run: pip install {extra}"
            raise click.ClickException(printable(message)) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION)
def main() -> None:
    """Recognise attribute-object compositions never seen in training, and the dishes of a menu."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError as error:
        raise PipelineError("No folder for temporary files can be written. Set TMPDIR to one that can.") from error
    set_up_process(keep_memory=click.get_current_context().invoked_subcommand != "serve")


for command in (
    daily.learn,
    daily.rollback,
    datasets.check,
    datasets.preview,
    datasets.precompute,
    research.train,
    research.evaluate,
    research.score,
    predict.predict,
    predict.menu,
    datasets.review,
    daily.export,
    daily.serve,
    predict.search,
    research.report,
    research.experiment,
    datasets.cache_commands,
):
    main.add_command(command)
