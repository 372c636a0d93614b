"""Transforms from raw values to the standardized matrix, and the detectors that select them."""
