"""The daily loop: from photos to the model that is served. It only calls the packages below it."""
