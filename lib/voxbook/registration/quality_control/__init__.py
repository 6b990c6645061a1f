"""Failure detection from the images alone."""
