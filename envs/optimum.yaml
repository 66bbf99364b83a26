# optimum-onnx needs transformers 4, so it cannot share the project's environment.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - pip
  - pip:
      - optimum-onnx==0.1.0
      - accelerate==1.16.0  # without it, a tied embedding is stored twice
      - transformers==4.57.6
      - onnx==1.24.0
      - onnxruntime==1.32.0
