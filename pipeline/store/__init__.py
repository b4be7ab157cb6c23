"""What is kept on disk: shards of keyed rows, tensor files and journals. It knows nothing of models or labels."""
