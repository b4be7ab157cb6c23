"""`best`: fit the light models that the cached features allow, and blend those that help."""
