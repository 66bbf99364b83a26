# optimum-intel needs another optimum than optimum-onnx does. OpenVINO is the project's version.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - torchvision=0.28.0=cpu*
  - pip
  - pip:
      - optimum-intel==2.2.0
      - transformers==5.5.4
      - nncf==3.4.0
      - openvino==2026.4.1
      - openvino-genai==2026.4.1.0
      - openvino-tokenizers==2026.4.1.0
