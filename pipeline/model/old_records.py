"""`run.json` of formats 1 and 2."""

from typing import Any

from pipeline.data.manifest import Label
from pipeline.utils.digests import digest_bytes


def upgraded_record(saved: Any, content: bytes) -> Any:
    """The fields of today's record, or None if the file is damaged. Format 2 begins with the digest of the rest."""
    if saved["format_version"] == 2:
        opening = f'{{"checksum": "{saved.pop("checksum")}", '.encode()
        return saved if opening == f'{{"checksum": "{digest_bytes(content[len(opening) :])}", '.encode() else None
    words, fitted = saved.pop("vocabulary"), saved.pop("fitted")
    words["labels"], names = words.pop("pairs"), {Label(*label): name for label, name in saved["names"]}
    named = fitted.get("names")
    saved["settings"]["prompts"]["form"] = "tokens"
    saved["backbones"] = [saved.pop("backbone")]
    return saved | {
        "method_version": 1,
        "vocabulary": words,
        "spellings": [names.get(label, str(label)) for label in (Label(*pair) for pair in words["labels"])],
        "chosen": {},
        "calibrated": {
            "plain": fitted["plain"]["calibration"],
            "names": named and {"weight": named["weight"], "calibration": named["calibration"]},
            "examples": {kind == "names": fit["examples"] for kind, fit in fitted.items()},
        },
    }
