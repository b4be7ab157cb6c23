"""Pretrained models, which are never trained: backbones, masks, depth, and the views that they make."""
