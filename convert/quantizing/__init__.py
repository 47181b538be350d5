"""Quantizing a checkpoint as it is read: one file a method."""
