"""The precision study of `docs/accuracy.md`."""
