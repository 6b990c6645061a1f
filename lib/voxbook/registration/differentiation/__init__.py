"""Gradients of a solution with respect to the inputs."""
