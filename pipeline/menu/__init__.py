"""The user's changes to the dishes that a run chooses among."""
