"""Assignment of targets to anchors and queries."""
