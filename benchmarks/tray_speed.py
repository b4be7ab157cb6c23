"""What trays cost: a tray of four portions through the service, and `train` once the photos are encoded.

The trays are repeated to make up each number, so their encoding is not timed.
"""

from itertools import cycle, islice
from pathlib import Path

import numpy as np
import support
from serve import service
from trays import Bench, tray_parser

from pipeline import api


def main() -> None:
    parser = tray_parser(__doc__)
    parser.add_argument("--trays", type=int, nargs="+", default=[600, 6000])
    options, figures = parser.parse_args(), {}
    with support.scratch() as scratch:
        bench, stores = Bench(options, scratch), ["--cache", options.cache.absolute(), "--runs", scratch / "runs"]
        known, _ = bench.split()
        for count in options.trays:
            api.precompute(bench.write(list(islice(cycle(known), count))), cache=options.cache, settings=bench.settings)
            seconds, gigabytes = support.command("train", "--stage", "locate", *stores, "--out", scratch / "run")
            figures[f"train on {count} trays: seconds, peak GB"] = [round(seconds), round(gigabytes, 1)]
        exported = api.export(scratch / "run", scratch / "out", int8=True, cache=options.cache)
        photos = [Path(tray.image).read_bytes() for tray in known if len(tray.portions) == 4][:20]
        with service(Path(exported.folder)) as (client, _):
            times = [
                support.seconds(lambda photo=photo: client.post("/predict", files={"photo": photo}).raise_for_status())
                for photo in photos
            ]
        figures["a tray of four portions, median seconds"] = float(np.median(times))
        figures["export, MB and agreement"] = [round(exported.bytes / 1e6), exported.agreement]
    support.show(figures, options.json)


if __name__ == "__main__":
    main()
