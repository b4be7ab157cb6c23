"""Files, digests and hardware. Nothing here knows of dishes or models."""
