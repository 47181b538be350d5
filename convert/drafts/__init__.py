"""The checkpoints of draft models, for speculative decoding. Each method's config and tensors have a file."""
