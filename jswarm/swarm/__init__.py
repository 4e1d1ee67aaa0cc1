"""Optimisers on flat vectors, for any pytree and any loss."""
