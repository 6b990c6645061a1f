"""From a pair of images to its levels: missing voxels, noise estimation and voxel weights."""
