"""The one way to tell whether a file is ours, and whole: its last line is a digest of its kind and all before it.

The digest is written in spaces and tabs. JSON, which has no comments, then stays JSON, and a page looks the same.
"""

import hashlib
import re

SEAL_BYTES = 97


def seal(kind: str, content: bytes) -> bytes:
    return content + _digest(kind, content)


def is_whole(kind: str, sealed: bytes) -> bool:
    return sealed[-SEAL_BYTES:] == _digest(kind, memoryview(sealed)[:-SEAL_BYTES])


def unseal(kind: str, sealed: bytes) -> bytes | None:
    """The content, or None if it is not as it was written."""
    return sealed[:-SEAL_BYTES] if is_whole(kind, sealed) else None


def has_seal(content: bytes) -> bool:
    """Whether a file ends in a seal, even one that no longer fits."""
    return bool(re.fullmatch(rb"[ \t]+\n", content[-SEAL_BYTES:]))


def _digest(kind: str, content: bytes | memoryview) -> bytes:
    (digest := hashlib.sha256(kind.encode())).update(content)
    return f"{int.from_bytes(digest.digest()[:12]):096b}\n".translate(str.maketrans("01", " \t")).encode()
