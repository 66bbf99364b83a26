# What llm-assay builds and measures. Edit it and run again: only what changed is redone.
# docs/configuration.md explains every key.

models:
  smollm2-135m-instruct: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a folder

# Each variant becomes a folder to deploy: results/MODEL/variants/VARIANT.
#   runtime:   pytorch, onnxruntime or openvino
#   precision: fp32, fp16, int8 or int4; pytorch takes fp32, bf16 or fp16
#   method:    rtn rounds, in seconds, and is the default. gptq takes minutes and loses less.
#   kernels:   assay runs on llm-assay's own CPU kernels, from a library in the variant's folder.
#   static:    fixed shapes, for NPUs. portable: true gives standard operators with dynamic shapes.
variants:
  pytorch:       {runtime: pytorch, precision: fp32}  # speed-ups are measured from this one
  onnx-int8:     {runtime: onnxruntime, precision: int8}
  onnx-int4:     {runtime: onnxruntime, precision: int4, method: gptq}
  onnx-kernels:  {runtime: onnxruntime, precision: int4, method: gptq, kernels: assay}
  onnx-static:   {runtime: onnxruntime, precision: int4, method: gptq, static: {context: 1024, window: 128}}
  openvino-int8: {runtime: openvino, precision: int8}
  openvino-int4: {runtime: openvino, precision: int4, method: gptq}

# The text that gptq calibrates on. The model writes its own unless you name one.
calibration:
  length: 256
  # text: calibration.jsonl

# Quality is measured against transformers in fp32, on other text.
parity:
  length: 256
  # text: held-out.txt
  # limits: {int4: {kl_mean: 0.1}}  # the report's answer comes from the variants within their limits

# Each batch is timed with each prompt length.
benchmark:
  batch: [1, 4]
  sequence: [32, 512]
  new_tokens: 32

# The report shows each variant's answers side by side.
# answers:
#   prompts: ["What is the capital of France?"]

# Your own labelled rows, or a task of lm-evaluation-harness, score each variant: docs/tasks.md.
# tasks:
#   tickets: {data: tickets.csv, prompt: "Ticket: {text}\nTopic:", answer: label, choices: [billing, bug]}
#   piqa: {lm_eval: piqa}

# What you need: docs/goals.md. The winner is the best of the variants that meet every requirement.
# With a goal you may leave the variants out, and the workflow searches for them.
# goal:
#   best: first_token_ms
#   at: {batch: 1, sequence: 400, new_tokens: 3}
#   require: {folder_mb: 120, first_token_ms: 300, kl_mean: 0.1, tickets_drop: 0.01}
