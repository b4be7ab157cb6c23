"""HDF5 shards of keyed rows. This package knows nothing of models or labels; cache/README.md has the format."""
