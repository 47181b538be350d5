"""Hugging Face folders and the Hub."""
