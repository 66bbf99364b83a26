# Compiled for this processor with the system's C++ compiler. conda-forge's build has no AVX.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - pip:
      - llama-cpp-python==0.3.38 --config-settings=cmake.define.GGML_NATIVE=ON
      - gguf==0.19.0
      - ml-dtypes==0.7.0
      - safetensors==0.8.0
