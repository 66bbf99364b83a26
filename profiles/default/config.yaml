# Snakemake reads these flags by itself.
keep-going: true  # one variant's failure does not stop the others
rerun-incomplete: true
scheduler: greedy  # needs no solver, which would run beside a timed job
