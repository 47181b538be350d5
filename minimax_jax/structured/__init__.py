"""Grammars, which hold a reply to a schema."""
