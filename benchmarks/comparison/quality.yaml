# What the comparison of quality adds to config.yaml.
variants:
  onnx-int4:     {runtime: onnxruntime, precision: int4}
  gptq:          {runtime: onnxruntime, precision: int4, method: gptq}
  gptq-5:        {runtime: onnxruntime, precision: int4, method: gptq, bits_per_weight: 5}
  gptqmodel:     {runtime: onnxruntime, precision: int4, method: gptqmodel}
  int8:          {runtime: onnxruntime, precision: int8}

  # Each budget is just under the size of that model's Q4_K_M.
  gptq-smollm2-135m: &small
    runtime: onnxruntime
    precision: int4
    method: gptq
    group_size: 16
    bits_per_weight: 6.13
    models: smollm2-135m
  gptq-smollm2-360m: {<<: *small, bits_per_weight: 5.92, models: smollm2-360m}
  distill: {<<: *small, method: distill}
