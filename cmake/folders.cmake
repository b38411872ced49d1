add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>")
# FARSPAN_WERROR is internal: the wheel's test sets it in order to compile with the same flags.
if(FARSPAN_DEVELOP OR FARSPAN_WERROR)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Werror>)
endif()

# One static library per source folder: src/a/b is farspan_a_b. TORCH marks the folders that may
# include ATen. USES lists other folders by their paths, and libraries by their targets.
function(farspan_folder path)
  cmake_parse_arguments(PARSE_ARGV 1 arg "TORCH" "" "USES")
  string(REPLACE "/" "_" name ${path})
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${path}/*.cpp)
  if(NOT sources)
    add_library(farspan_${name} INTERFACE)
    target_include_directories(farspan_${name} INTERFACE ${PROJECT_SOURCE_DIR}/src)
    return()
  endif()
  add_library(farspan_${name} STATIC ${sources})
  target_include_directories(farspan_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  foreach(used IN LISTS arg_USES)
    if(IS_DIRECTORY ${PROJECT_SOURCE_DIR}/src/${used})
      string(REPLACE "/" "_" used farspan_${used})
    endif()
    target_link_libraries(farspan_${name} PUBLIC ${used})
  endforeach()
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
