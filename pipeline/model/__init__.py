"""A trained `Run`, its `Menu`, the `Head` that turns features into probabilities, and the `Recognizer`."""
