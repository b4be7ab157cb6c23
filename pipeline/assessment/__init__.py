"""A run's answers beside the truth."""
