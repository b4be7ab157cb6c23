"""From photos to features: the extractors, the dask runner, and the cache with its shards."""
