"""What large models cost to build. docs/large-models.md has the method and the figures."""
