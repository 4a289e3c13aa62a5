"""Annealed Langevin chains."""
