"""From features to scores over a menu. It needs neither the trainer nor dask."""
