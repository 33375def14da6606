"""Similarity matrices."""
