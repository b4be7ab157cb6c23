"""A saved run, its menu, and the one path from features to answers. It needs neither the trainer nor dask."""
