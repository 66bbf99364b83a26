"""The earlier pipeline."""
