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
    threads: lambda w: usable_cores() if specs.recipes[w.recipe].method == "gptq" else 1
    resources:
        machine=lambda w, threads: share(threads),
    log:
        "results/logs/{model}/quantize/{recipe}.log",
    script:
        "../scripts/quantize.py"
