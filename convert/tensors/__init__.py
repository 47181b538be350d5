"""Tensors' names, shapes and number formats."""
