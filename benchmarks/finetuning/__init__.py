"""LoRA on the demo model: what it learns, and how fast beside transformers with peft."""
