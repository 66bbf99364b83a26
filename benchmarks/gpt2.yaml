# A model that is traced, at each precision. docs/performance.md has the command and the figures.
models:
  gpt2: openai-community/gpt2
variants:
  pytorch:       {runtime: pytorch, precision: fp32}
  onnx-fp32:     {runtime: onnxruntime, precision: fp32}
  onnx-fp16:     {runtime: onnxruntime, precision: fp16}
  onnx-int8:     {runtime: onnxruntime, precision: int8}
  onnx-int4:     {runtime: onnxruntime, precision: int4}
  openvino-fp32: {runtime: openvino, precision: fp32}
  openvino-fp16: {runtime: openvino, precision: fp16}
  openvino-int8: {runtime: openvino, precision: int8}
  openvino-int4: {runtime: openvino, precision: int4}
benchmark: {batch: 1, sequence: 128, runs: 3}
