"""The options, each declared once for Python, the flags and `plan`."""
