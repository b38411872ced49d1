Python_add_library(farspan_python MODULE WITH_SOABI binding.cpp hosted.cpp library.cpp)
target_link_libraries(farspan_python PRIVATE farspan_frontends_cli farspan_frontends_module ${TORCH_DIR}/lib/libtorch_python.so)
target_compile_options(farspan_python PRIVATE -O1)
target_link_options(farspan_python PRIVATE LINKER:--exclude-libs,ALL)
# The package imports torch first, which loads its libraries wherever they are.
set_target_properties(farspan_python PROPERTIES OUTPUT_NAME _core CXX_VISIBILITY_PRESET hidden)
if(FARSPAN_DEVELOP)
  set_target_properties(farspan_python PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/farspan)
endif()

set(version_file ${CMAKE_CURRENT_BINARY_DIR}/_torch_version.txt)
file(CONFIGURE OUTPUT ${version_file} CONTENT "${TORCH_VERSION}\n")
set_property(TARGET farspan_python APPEND PROPERTY LINK_DEPENDS ${version_file})
add_custom_command(TARGET farspan_python POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy_if_different ${version_file} $<TARGET_FILE_DIR:farspan_python>)

install(TARGETS farspan_python LIBRARY DESTINATION farspan COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${version_file} DESTINATION farspan COMPONENT python EXCLUDE_FROM_ALL)
# scripts/wheel gathers these.
install(DIRECTORY ${PROJECT_BINARY_DIR}/licenses DESTINATION farspan COMPONENT python OPTIONAL EXCLUDE_FROM_ALL)
