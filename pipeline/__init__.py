"""Compositional zero-shot recognition from cached frozen tokens.

The public API is `pipeline.api`, whose `Recognizer` can be imported from here too. Every other module may change.
"""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.api import Recognizer

if sys.platform == "win32":
    raise SystemExit("pipeline needs Linux. On Windows, install and run it inside WSL.")

__all__ = ["Recognizer"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name == "Recognizer":
        from pipeline.api import Recognizer

        return Recognizer
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}; the public API is in pipeline.api")
