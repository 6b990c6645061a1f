"""Minimization of an objective over the parameters of a transform model."""
