# One fake server, linked three times. The copies differ in which of its functions they export.
add_library(strategy_cases OBJECT fake_triton.cpp cases.cpp)
target_compile_options(strategy_cases PRIVATE -Wall -Wextra)
enable_sanitizers(strategy_cases)
find_package(Threads REQUIRED)

function(add_fake_server name)
  add_executable(${name} $<TARGET_OBJECTS:strategy_cases>)
  enable_sanitizers(${name})
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS} Threads::Threads)
  foreach(pattern ${ARGN})
    target_link_options(${name} PRIVATE "LINKER:--export-dynamic-symbol=${pattern}")
  endforeach()
  add_test(NAME ${name} COMMAND ${name} $<TARGET_FILE:batchstrategy> ${name})
endfunction()

add_fake_server(whole_server TRITON*)
add_fake_server(server_without_priority
  TRITONBACKEND_* TRITONSERVER_Error* TRITONSERVER_Log* TRITONSERVER_Message*)
add_fake_server(server_without_anything)
set_tests_properties(server_without_anything PROPERTIES
  PASS_REGULAR_EXPRESSION "is off, because this server lacks TRITONSERVER_LogMessage.*all passed")
