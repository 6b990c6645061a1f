"""`view.chapter`: the interface through which a chapter uses `voxbook.book`."""
