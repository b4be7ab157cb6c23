from pathlib import Path

import click

from pipeline.cli import common

POSITIVE = click.IntRange(1)


@click.command()
@click.argument("folder", metavar="DIR", type=common.EXISTING_FOLDER)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--max-bytes", type=POSITIVE, help="The largest upload.  [default: 20 million]")
@click.option("--max-pixels", type=POSITIVE, help="The largest photo.  [default: 50 million]")
@click.option("--queue", type=POSITIVE, help="Requests in hand before others get 503.  [default: 64]")
@click.option("--corrections", type=common.FOLDER, help="Store the photos that the page corrects in this folder.")
@click.option("--corrections-bytes", type=POSITIVE, help="That folder's cap.  [default: 2,000 million]")
@click.option("--allow-origin", metavar="URL", multiple=True, help="A site whose pages may call it. May be repeated.")
def serve(
    folder: Path, host: str, port: int, corrections: Path | None, allow_origin: tuple[str, ...], **limits: int | None
) -> None:
    """Serve an export over HTTP, with a page to try it on. Set PIPELINE_API_KEY to require a key."""
    from pipeline.serving.gate import Limits
    from pipeline.serving.server import serve

    serve(
        folder,
        host,
        port,
        Limits(**{name: value for name, value in limits.items() if value}),
        corrections,
        allow_origin,
    )
