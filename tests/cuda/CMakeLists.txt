find_package(CUDAToolkit QUIET)
find_path(SHARDGRAD_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT CUDAToolkit_FOUND OR NOT SHARDGRAD_NCCL_INCLUDE_DIR)
  return()
endif()

add_subdirectory(stand_in)

add_executable(test_stand_in stand_in_test.cpp ../support/main.cpp)
shardgrad_configure(test_stand_in)
target_compile_options(test_stand_in PRIVATE -O0 -fsanitize=alignment
                       -fsanitize-undefined-trap-on-error)
target_link_libraries(test_stand_in PRIVATE stand_in doctest::doctest)
add_test(NAME stand_in COMMAND test_stand_in)
