"""From scores to probabilities, predictions and metrics, in numpy."""
