"""The gradient loop, held-out scores, and the calibration that is fitted on them."""
