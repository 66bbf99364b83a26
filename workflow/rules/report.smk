rule summary:
    """Tabulate size and quality. Nothing is timed for it."""
    input:
        inputs.for_summary(settings),
        this_run.unsettled(),
    output:
        layout.SUMMARY,
    params:
        spec=lambda w: specs.table(with_grid=False),
    resources:
        machine=share(1),
        **needs("small"),
    log:
        "results/logs/summary.log",
    script:
        "../scripts/summary.py"


rule report:
    """Tabulate speed, memory, size and quality."""
    input:
        inputs.for_report(settings),
        layout.SUMMARY,
    output:
        layout.REPORT,
    params:
        spec=lambda w: specs.table(with_grid=True),
    resources:
        machine=share(1),
        **needs("small"),
    log:
        "results/logs/report.log",
    script:
        "../scripts/report.py"
