"""transformers, eager or compiled: the baseline."""
