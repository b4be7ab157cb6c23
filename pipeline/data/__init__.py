"""Datasets: which photos there are, what they show, and how they are split."""
