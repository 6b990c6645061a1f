"""Grids, images, transforms, resampling and pyramids: geometry and nothing else."""
