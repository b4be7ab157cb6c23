"""Train from the cache, keep the runs, and judge them."""
