"""From the dialects of `config.json` to one frozen `ModelConfig`."""
