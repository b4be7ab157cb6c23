"""Put a run to work on new photos and on queries."""
