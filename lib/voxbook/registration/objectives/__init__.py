"""Data terms: metrics that compare the fixed image with the warped one."""
