"""The frozen pretrained models: backbones, SAM and depth. Nothing here knows of datasets or the cache."""
