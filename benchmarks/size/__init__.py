"""What large models cost to build. docs/performance.md has the method and the figures."""
