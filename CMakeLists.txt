cmake_minimum_required(VERSION 3.22)
project(farspan VERSION 0.1.0 LANGUAGES CXX)

option(FARSPAN_DEVELOP "Build the tests and benchmarks, with warnings as errors" OFF)
option(FARSPAN_FAST_BUILD "Compile each folder that includes ATen as one file" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/dependencies.cmake)
include(cmake/folders.cmake)

# A folder uses only folders listed above it.
farspan_folder(base USES farspan_fmt farspan_xxhash)
farspan_folder(codec USES farspan_base hwy::hwy)
farspan_folder(plan USES farspan_base)
farspan_folder(data USES farspan_base nlohmann_json::nlohmann_json ZLIB::ZLIB)
farspan_folder(watch USES farspan_base farspan_asio nlohmann_json::nlohmann_json)
farspan_folder(format USES farspan_plan nlohmann_json::nlohmann_json)
farspan_folder(link USES farspan_watch OpenSSL::SSL)
farspan_folder(comm TORCH USES farspan_codec farspan_link)
farspan_folder(shard TORCH USES farspan_comm farspan_plan)
farspan_folder(split TORCH USES farspan_shard)
farspan_folder(model TORCH USES farspan_split farspan_data farspan_format)
farspan_folder(optim TORCH USES farspan_shard)
farspan_folder(store TORCH USES farspan_optim farspan_format)
farspan_folder(pipeline TORCH USES farspan_model)
farspan_folder(train TORCH USES farspan_pipeline farspan_store)
farspan_folder(cli TORCH USES farspan_train CLI11::CLI11 tomlplusplus::tomlplusplus)

# The wire formats give the same bytes on every target only if no multiply and add are fused.
target_compile_options(farspan_codec PRIVATE -O3 -ffp-contract=off)
set_source_files_properties(src/cli/arguments.cpp PROPERTIES
  COMPILE_DEFINITIONS FARSPAN_VERSION="${PROJECT_VERSION}" COMPILE_OPTIONS -O0)

add_subdirectory(python)
if(FARSPAN_DEVELOP)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
