# gptqmodel pins an older numpy than the project's.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - pip
  - pip:
      - gptqmodel==7.6.0
      - transformers==5.27.1
