"""Errors, atomic writes and progress: what every other layer may use."""
