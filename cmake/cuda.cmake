# The GPU kernels need the CUDA toolkit, and a PyTorch that was built for CUDA.
include(CheckLanguage)
if(FARSPAN_CUDA AND EXISTS ${TORCH_DIR}/lib/libc10_cuda.so)
  check_language(CUDA)
endif()

if(FARSPAN_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90)
  endif()
  enable_language(CUDA)

  # A driver that suits PyTorch suits any toolkit of the same major version, and any older one.
  file(STRINGS ${TORCH_DIR}/version.py torch_cuda REGEX "^cuda")
  string(REGEX MATCH "[0-9]+" torch_cuda "${torch_cuda}")
  string(REGEX MATCH "[0-9]+" toolkit ${CMAKE_CUDA_COMPILER_VERSION})
  if(toolkit GREATER torch_cuda)
    message(WARNING "nvcc is from CUDA ${toolkit}, and PyTorch is for CUDA ${torch_cuda}. Farspan's "
                    "kernels will need a newer driver than PyTorch does; farspan doctor checks that.")
  endif()

  set(exact_kernels src/ops/codec/cuda/kernels.cu src/ops/cuda/storage.cu)
  add_library(farspan_kernels STATIC ${exact_kernels} src/ops/cuda/launch.cu)
  target_include_directories(farspan_kernels PUBLIC src)
  # See Note [Identical results].
  set_source_files_properties(${exact_kernels} PROPERTIES COMPILE_OPTIONS --fmad=false)

  add_executable(gpu_bench bench/gpu_bench.cu)
  target_link_libraries(gpu_bench PRIVATE farspan_kernels farspan_ops_codec)

  # Older CMake cannot ask nvcc for C++20.
  set_target_properties(farspan_kernels gpu_bench PROPERTIES CUDA_STANDARD 17)

  target_sources(farspan_ops PRIVATE src/ops/cuda/present.cpp)
  target_link_libraries(farspan_ops PRIVATE farspan_kernels)
else()
  if(FARSPAN_CUDA AND EXISTS ${TORCH_DIR}/lib/libc10_cuda.so)
    message(WARNING "PyTorch is for CUDA, but no working nvcc is on the PATH, so Farspan gets no CUDA "
                    "kernels: a GPU will be slower, and lack 8-bit wires, --state 8bit and --quantize.")
  endif()
  target_sources(farspan_ops PRIVATE src/ops/cuda/absent.cpp)
endif()
