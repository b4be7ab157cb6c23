"""Questions about photos, not about a run."""
