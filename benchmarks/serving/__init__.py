"""The server under load, and what the prefix cache saves."""
