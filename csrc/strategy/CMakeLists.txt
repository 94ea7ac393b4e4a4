# The batch strategy, which Triton loads. It needs neither Python nor Triton to build.
add_library(batchstrategy MODULE hooks.cpp)
set_target_properties(batchstrategy PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
target_compile_options(batchstrategy PRIVATE -Wall -Wextra)
target_link_libraries(batchstrategy PRIVATE ${CMAKE_DL_LIBS})
# Triton closes the library before it stops the thread that calls it. With nodelete, the code stays.
target_link_options(batchstrategy PRIVATE
  LINKER:-z,nodelete LINKER:--as-needed LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS batchstrategy DESTINATION tritonbatch/_lib)

if(TRITONBATCH_SANITIZE)
  enable_sanitizers(batchstrategy)
  add_subdirectory(test)
endif()
