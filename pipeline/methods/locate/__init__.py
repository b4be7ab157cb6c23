"""Several dishes in one photo, and where each is. G is the side of the grid of patches, so T is G²."""
