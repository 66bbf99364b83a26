# Our side of the comparison. The working directory is build/comparison.
models:
  smollm2-135m: HuggingFaceTB/SmolLM2-135M-Instruct
  smollm2-360m: HuggingFaceTB/SmolLM2-360M-Instruct

variants:
  onnx-fast:     {runtime: onnxruntime, precision: int4, method: gptq, group_size: 128}
  openvino-fast: {runtime: openvino, precision: int4, method: gptq, group_size: 128}
  onnx-int4:     {runtime: onnxruntime, precision: int4}

parity:
  text: ../../../shared/data/wikitext-2/test.txt
  tokens: 4096
  length: 512

benchmark:
  batch: 1
  sequence: 128
  runs: 15
