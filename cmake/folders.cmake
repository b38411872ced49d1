add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
if(FARSPAN_DEVELOP)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

# One static library a source folder. TORCH marks those that may include ATen.
function(farspan_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "TORCH" "" "USES")
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name}/*.cpp)
  add_library(farspan_${name} STATIC ${sources})
  target_include_directories(farspan_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(farspan_${name} PUBLIC ${arg_USES})
  if(arg_TORCH)
    target_link_libraries(farspan_${name} PUBLIC farspan_torch)
    farspan_fast_build(farspan_${name})
  endif()
endfunction()

# Parsing ATen costs more than compiling most of our files, so a target does it once.
function(farspan_fast_build target)
  if(FARSPAN_FAST_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
    # GCC takes the files that a unity file includes for headers.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
  endif()
endfunction()
