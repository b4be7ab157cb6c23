"""Which photos still lack which rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pipeline.features.cache import Cache
from pipeline.features.graph import Extractor, Photo, upstream
from pipeline.features.rows import Rows


@dataclass(frozen=True)
class Task:
    """One shard's worth of photos that lack the same extractors."""

    photos: list[Photo]
    extractors: list[Extractor]
    stored: dict[str, Rows]
    """Rows of other extractors that the cache holds for these photos, by extractor id."""


def make_tasks(
    cache: Cache, older: Mapping[str, str], extractors: Sequence[Extractor], photos: Sequence[Photo], shard_size: int
) -> Iterator[Task]:
    """The work that is left. Photos with the same content are computed once. `older` is from `format_1_ids`."""
    storable = [extractor for extractor in upstream(extractors).values() if extractor.row_bytes]
    held_in = {extractor.id: cache.shard_set(extractor.id, older.get(extractor.id)) for extractor in storable}
    claimed: dict[str, set[str]] = {extractor.id: set() for extractor in extractors}
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Photo]] = {}
    for photo in photos:
        lacking = []
        for extractor in extractors:
            if (key := extractor.key(photo)) not in held_in[extractor.id] and key not in claimed[extractor.id]:
                claimed[extractor.id].add(key)
                lacking.append(extractor.id)
        if lacking:
            held = tuple(extractor.id for extractor in storable if extractor.key(photo) in held_in[extractor.id])
            groups.setdefault((tuple(lacking), held), []).append(photo)
    for (lacking_ids, held), members in groups.items():
        wanted = [extractor for extractor in extractors if extractor.id in lacking_ids]
        useful = [extractor for extractor in upstream(wanted, stop=held).values() if extractor.id in held]
        rows = {
            extractor.id: held_in[extractor.id].rows([extractor.key(photo) for photo in members])
            for extractor in useful
        }
        for start in range(0, len(members), shard_size):
            part = slice(start, start + shard_size)
            yield Task(members[part], wanted, {extractor: stored[part] for extractor, stored in rows.items()})
