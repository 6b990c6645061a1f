"""Registrations as work on files: one pair, or a cohort on Dask."""
