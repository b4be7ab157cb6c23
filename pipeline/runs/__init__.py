"""A run's folder, record and identity."""
