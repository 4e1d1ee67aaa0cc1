"""Pruning that makes arrays smaller: structure -> statistics -> masks -> a smaller pytree."""
