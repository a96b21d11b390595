channels:
  - conda-forge
dependencies:
  - python=3.12
  # PyPI's torch brings gigabytes of CUDA.
  - pytorch-cpu=2.13
