"""Compositional zero-shot recognition from cached frozen tokens."""
