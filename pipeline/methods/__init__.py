"""The methods. They see tokens, never images. Axes: B batch, T tokens, D width, A attributes, O objects, P pairs."""
