"""Semi-dense registration by matching supervoxels."""

from voxbook.supervoxels.api import Match, match, match_partitions
from voxbook.supervoxels.paper import Features, Matching
from voxbook.supervoxels.partitions import Partition, partition
from voxbook.supervoxels.tissue import Tissue

__all__ = ["Features", "Match", "Matching", "Partition", "Tissue", "match", "match_partitions", "partition"]
