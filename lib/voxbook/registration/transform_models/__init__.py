"""Parametrizations of a transform, with their regularizers."""
