# All that a build from source needs, without root. See docs/install.md.
name: farspan
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - gxx_linux-64=12
  - sysroot_linux-64=2.28
  - cmake
  - ninja
  - make
  - libhwy
  - cli11
  - tomlplusplus
  - nlohmann_json
  - xxhash
  - asio
  - openssl
  - zlib
  - zstd
  # For the CUDA kernels. The major version must not be above that of PyTorch's CUDA.
  - cuda-nvcc
  - cuda-version=13
  - pip:
      - torch
      - scikit-build-core>=1.2
