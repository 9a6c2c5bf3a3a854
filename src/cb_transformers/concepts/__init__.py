"""Concept lists, and labelling texts with them."""
