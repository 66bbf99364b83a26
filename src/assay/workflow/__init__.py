"""What the Snakefile and its scripts call. Nothing here imports an ML framework."""
