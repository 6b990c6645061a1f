"""Reports, the viewer, and the planes and overlays that they show."""
