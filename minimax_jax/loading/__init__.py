"""One path to a model: `prepare` checks and sizes it from headers alone, and `load` reads its weights."""
