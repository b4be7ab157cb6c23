"""The nightly run, from photos to the model that is served."""
