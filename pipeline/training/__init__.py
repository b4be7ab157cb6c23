"""The gradient loop, runs' identities, and calibration."""
