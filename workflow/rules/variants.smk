rule tokenizer:
    """Settle the special tokens, and check the tokenizer in ONNX Runtime GenAI."""
    input:
        source=manifest(layout.SOURCE),
    output:
        directory(layout.TOKENIZER),
        manifest(layout.TOKENIZER),
    params:
        spec=lambda w: specs.tokenizer(w.model),
    resources:
        machine=share(1),
        **placement("small"),
    conda:
        placement.environment("small")
    log:
        "results/logs/{model}/tokenizer.log",
    script:
        "../scripts/prepare_tokenizer.py"


rule openvino_tokenizer:
    """Convert the tokenizer that OpenVINO GenAI needs beside a variant, and check it there."""
    input:
        source=manifest(layout.SOURCE),
    output:
        directory(layout.OPENVINO_TOKENIZER),
        manifest(layout.OPENVINO_TOKENIZER),
    params:
        spec=lambda w: specs.openvino_tokenizer(w.model),
    resources:
        machine=share(1),
        **placement("small"),
    conda:
        placement.environment("small")
    log:
        "results/logs/{model}/openvino-tokenizer.log",
    script:
        "../scripts/openvino_tokenizer.py"


rule optimum:
    """Export with optimum, in its own environment."""
    wildcard_constraints:
        variant=one_of(n for n, v in settings.variants.items() if v.route == "optimum"),
    input:
        source=manifest(layout.SOURCE),
    output:
        temp(directory(layout.OPTIMUM)),
    params:
        spec=lambda w: specs.optimum(w.model, w.variant),
        kind=lambda w: [settings.variants[w.variant].runtime, settings.variants[w.variant].precision],
        source=lambda w: layout.SOURCE.format(model=w.model),
        script=lambda w, input: specs.optimum_script,  # as a path, whose changes rerun nothing
    resources:
        machine=share(1),
        **placement("outside"),
    conda:
        lambda w: str(specs.optimum_environment(w.variant))
    log:
        "results/logs/{model}/optimum/{variant}.log",
    shell:
        "python {params.script:q} {params.kind} {params.source} {output} >{log} 2>&1"


for precision in ("fp32", "bf16", "fp16", "int8", "int4"):

    rule:
        """Write a self-contained folder for one runtime."""
        name:
            f"variant_{precision}"
        wildcard_constraints:
            variant=one_of(n for n, v in settings.variants.items() if v.precision == precision),
        input:
            unpack(lambda w: inputs.for_variant(settings, w.model, w.variant)),
            source=manifest(layout.SOURCE),
        output:
            directory(layout.VARIANT),
            manifest(layout.VARIANT),
        params:
            spec=lambda w: specs.variant(w.model, w.variant),
        threads: lambda w: placement.threads(w) if settings.variants[w.variant].transform else 1
        resources:
            machine=lambda w, threads: share(threads),
            **placement("variant"),
        conda:
            placement.environment("variant")
        log:
            "results/logs/{model}/variants/{variant}.log",
        script:
            "../scripts/variant.py"
