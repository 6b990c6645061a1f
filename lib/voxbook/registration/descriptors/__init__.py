"""MIND, SSC and custom descriptors, on whole images and on samples."""
