"""One module per rule: paths and settings in, an artifact out. None needs Snakemake."""
