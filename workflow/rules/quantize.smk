rule quantize:
    """Quantize a checkpoint's weights once, for every runtime that packs them."""
    input:
        unpack(lambda w: inputs.for_weights(specs, w.model, w.recipe)),
        source=manifest(layout.SOURCE),
    output:
        directory(layout.WEIGHTS),
        manifest(layout.WEIGHTS),
    params:
        spec=lambda w: specs.weights(w.model, w.recipe),
    threads: usable_cores()
    resources:
        # Rounding leaves room for the graph jobs, which would otherwise run with idle cores.
        machine=lambda w, threads: share(threads - (specs.recipes[w.recipe].method == "rtn")),
    log:
        "results/logs/{model}/quantize/{recipe}.log",
    script:
        "../scripts/quantize.py"


rule gptq_checkpoint:
    """Save a recipe's weights in the format that gptqmodel loads."""
    input:
        source=manifest(layout.SOURCE),
        weights=manifest(layout.WEIGHTS),
    output:
        directory(layout.CHECKPOINT),
        manifest(layout.CHECKPOINT),
    params:
        spec=lambda w: specs.gptq_checkpoint(w.model, w.recipe),
    resources:
        machine=share(1),
    log:
        "results/logs/{model}/checkpoints/{recipe}.log",
    script:
        "../scripts/gptq_checkpoint.py"
