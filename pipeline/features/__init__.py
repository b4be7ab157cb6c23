"""What a method reads of a photo, from the cache's shards or from its pixels."""
