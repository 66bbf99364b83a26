rule openvino_tokenizer:
    """Convert the tokenizer that OpenVINO GenAI needs beside a variant."""
    input:
        source=manifest(layout.SOURCE),
    output:
        directory(layout.OPENVINO_TOKENIZER),
        manifest(layout.OPENVINO_TOKENIZER),
    params:
        spec=lambda w: specs.openvino_tokenizer(w.model),
    resources:
        machine=share(1),
    log:
        "results/logs/{model}/openvino-tokenizer.log",
    script:
        "../scripts/openvino_tokenizer.py"


for precision in ("fp32", "fp16", "int8", "int4"):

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
        resources:
            machine=share(1),
        log:
            "results/logs/{model}/variants/{variant}.log",
        script:
            "../scripts/variant.py"
