"""The portions on a tray. G is the side of the grid of patches, so T is G². K counts a tray's candidate portions."""
