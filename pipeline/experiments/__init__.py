"""The papers' tables and sweeps, over several seeds."""
