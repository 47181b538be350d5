"""The precision study of `docs/precision.md`."""
