"""Fine-tuning: `examples` reads the data, `batches` packs it, `step` learns from it, and `run` joins them."""
