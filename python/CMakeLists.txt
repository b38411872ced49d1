Python_add_library(farspan_python MODULE WITH_SOABI binding.cpp)
target_link_libraries(farspan_python PRIVATE farspan_cli)
target_compile_definitions(farspan_python PRIVATE FARSPAN_TORCH_VERSION="${TORCH_VERSION}")
target_link_options(farspan_python PRIVATE LINKER:--exclude-libs,ALL)
# The package imports torch first, which loads its libraries wherever they are.
set_target_properties(farspan_python PROPERTIES OUTPUT_NAME _core CXX_VISIBILITY_PRESET hidden)

if(FARSPAN_DEVELOP)
  set_target_properties(farspan_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/farspan)
endif()
install(TARGETS farspan_python LIBRARY DESTINATION farspan)
