"""Batches as a function of position."""
