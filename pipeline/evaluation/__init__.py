"""Candidate sets, the bias curve and the metrics. Plain numpy: it scores any model."""
