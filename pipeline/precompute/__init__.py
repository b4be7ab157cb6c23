"""Fill the cache: the mask, depth and token stages, and the dask runner that they share."""
