"""Building and checking iou_ext. Not installed."""
