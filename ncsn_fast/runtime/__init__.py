"""Keeps a live module ready to run: packed weights, and programs for the shapes in use."""
