"""SalientFusion: Context-Aware Compositional Zero-Shot Food Recognition, Eqs. 1-10."""
