"""The command line. Each command imports what it needs when it runs, so `--help` is instant."""

import logging
from typing import Any

import click

from pipeline.cli import daily, datasets, predict, research
from pipeline.cli.common import printable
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
        except (PipelineError, OSError) as error:
            raise click.ClickException(printable(str(error) or type(error).__name__)) from error
        except ModuleNotFoundError as error:
            extra = "'.[serve]'" if context.invoked_subcommand == "serve" else "."
            raise click.ClickException(
                f"{error.name} is not installed. In a clone, run: pip install {extra}"
            ) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION)
def main() -> None:
    """Recognise attribute-object compositions never seen in training, and the dishes of a menu."""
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
