# Snakemake reads these flags by itself.
keep-going: true  # one variant's failure does not stop the others
rerun-incomplete: true
scheduler: greedy  # needs no solver, which would run beside a timed job
force-use-threads: true  # a job starts its own process if it needs one, and not a second Snakemake
rerun-triggers: [mtime]  # which jobs are due follows from their keys, and from no record of Snakemake's
