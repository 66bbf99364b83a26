# yaml-language-server: $schema=workflow/schemas/config.schema.json
# docs/configuration.md explains every key.

models:
  smollm2-135m: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder

variants:
  pytorch:       {runtime: pytorch, precision: fp32}
  onnx-fp32:     {runtime: onnxruntime, precision: fp32}
  onnx-fp16:     {runtime: onnxruntime, precision: fp16}
  onnx-int8:     {runtime: onnxruntime, precision: int8}
  onnx-rtn:      {runtime: onnxruntime, precision: int4}
  onnx-int4:     {runtime: onnxruntime, precision: int4, method: gptq}
  onnx-kernels:  {runtime: onnxruntime, precision: int4, method: gptq, kernels: assay}
  openvino-fp16: {runtime: openvino, precision: fp16}
  openvino-int8: {runtime: openvino, precision: int8}
  openvino-gptq: {runtime: openvino, precision: int4, method: gptq}  # the weights of onnx-int4

benchmark:
  batch: [1, 4]
  sequence: [32, 512]
  new_tokens: 32
