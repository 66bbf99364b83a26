from assay.config import Variant
from assay.workflow.job import running

with running(snakemake) as job:
    variant, source, weights = Variant(**job.settings), job.folder("source"), job.folder("weights")
    if variant.runtime == "onnxruntime":
        from assay.stages.onnx_variant import write_onnx_variant

        write_onnx_variant(variant, source, weights, job.folder("graph"), job.output)
    elif variant.runtime == "openvino":
        from assay.stages.openvino_variant import write_openvino_variant

        write_openvino_variant(variant, source, weights, job.folder("tokenizer"), job.output)
    else:
        from assay.stages.pytorch_variant import write_pytorch_variant

        write_pytorch_variant(variant, source, job.output)
