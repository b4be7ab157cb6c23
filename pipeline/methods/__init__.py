"""The methods. They see features, never images.

Axes: B batch, T tokens, D width, A attributes, O objects, P classes (pairs, or plain dishes).
"""
