"""The published datasets, and the demo."""
