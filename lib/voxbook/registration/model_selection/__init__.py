"""Choosing hyperparameters from the data."""
