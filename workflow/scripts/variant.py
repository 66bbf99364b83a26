from entry import running

with running(snakemake) as job:
    from assay.config import Variant
    from assay.config.text import user_path

    variant, source = Variant(**job.settings), job.folder("source")
    weights, tokenizer = job.optional_folder("weights"), job.folder("tokenizer")
    if variant.route != "assay":
        from assay.stages.foreign_variant import write_foreign_variant

        made = job.path("made") if variant.path is None else user_path(variant.path)
        write_foreign_variant(variant, source, made, tokenizer, job.output)
    elif variant.transform:
        from assay.stages.transformed_variant import write_transformed_variant

        graph, calibration = job.optional_folder("graph"), job.optional_folder("calibration")
        write_transformed_variant(variant, source, tokenizer, graph, calibration, job.output)
    elif variant.writes_onnx:
        from assay.runtimes.onnx.build import write_onnx_variant

        write_onnx_variant(variant, source, weights, job.folder("graph"), job.output, tokenizer)
    elif variant.runtime == "openvino":
        from assay.runtimes.openvino.build import write_openvino_variant

        write_openvino_variant(
            variant, source, weights, tokenizer, job.folder("exported"), job.output
        )
    else:
        from assay.runtimes.pytorch.build import write_pytorch_variant

        write_pytorch_variant(variant, source, tokenizer, job.output)
