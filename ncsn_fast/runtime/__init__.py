"""Keeps a live module ready to run: its packed weights, its programs, and what has changed."""
