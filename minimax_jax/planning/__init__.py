"""What fits on which GPUs, worked out from a config with no weights and no GPU."""
