"""Small files, atomic folders, locks and worker pools."""
