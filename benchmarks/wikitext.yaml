# Quality on WikiText-2's test set, which no variant is calibrated on. See docs/performance.md.
models:
  smollm2-135m: HuggingFaceTB/SmolLM2-135M-Instruct

variants:
  onnx-fp32:     {runtime: onnxruntime, precision: fp32}
  onnx-int8:     {runtime: onnxruntime, precision: int8}
  onnx-plain:    {runtime: onnxruntime, precision: int4, symmetric: true, clip_search: false}
  onnx-int4:     {runtime: onnxruntime, precision: int4}
  onnx-gptq:     {runtime: onnxruntime, precision: int4, method: gptq}
  openvino-fp32: {runtime: openvino, precision: fp32}
  openvino-gptq: {runtime: openvino, precision: int4, method: gptq}

parity:
  text: ../shared/data/wikitext-2/test.txt
  tokens: 4096
  length: 512
  limits:
    fp32: {max_logit_diff: 1e-3}
