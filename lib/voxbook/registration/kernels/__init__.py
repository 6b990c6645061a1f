"""Fused numba implementations of the descriptors and the metric. They hold no policy."""
