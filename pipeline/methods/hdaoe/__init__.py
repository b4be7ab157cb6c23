"""HDA-OE: Hybrid Discriminative Attribute-Object Embedding Network, Eqs. 1-13."""
