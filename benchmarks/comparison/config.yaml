# Our side of the comparison. The working directory is build/comparison.
models:
  smollm2-135m: HuggingFaceTB/SmolLM2-135M-Instruct
  smollm2-360m: HuggingFaceTB/SmolLM2-360M-Instruct
  smollm2-1.7b: HuggingFaceTB/SmolLM2-1.7B-Instruct

variants:
  kernels:       {runtime: onnxruntime, precision: int4, method: gptq, group_size: 128, kernels: assay}
  onnx-fast:     {runtime: onnxruntime, precision: int4, method: gptq, group_size: 128}
  kernels-int8:  {runtime: onnxruntime, precision: int8, kernels: assay}
  int8-openvino: {runtime: openvino, precision: int8}

parity:
  text: ../../../shared/data/wikitext-2/test.txt
  tokens: 4096
  length: 512
