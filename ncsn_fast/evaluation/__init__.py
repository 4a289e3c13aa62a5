"""Scoring samples against real data."""
