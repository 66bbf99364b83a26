"""transformers in eager mode: the baseline."""
