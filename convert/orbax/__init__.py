"""The converted format, which `docs/formats.md` describes."""
