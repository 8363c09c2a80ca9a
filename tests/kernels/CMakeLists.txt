# The CPU back end and its tests, without the rest of the library: a quick first build for another
# processor. scripts/check_aarch64.sh uses it.
find_package(doctest QUIET)
if(NOT doctest_FOUND)
  return()
endif()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/backends/base/*.cpp ${PROJECT_SOURCE_DIR}/backends/api/*.cpp ${PROJECT_SOURCE_DIR}/backends/cpu/*.cpp)
shardgrad_add_library(shardgrad_kernels kernels STATIC EXCLUDE_FROM_ALL ${kernel_sources})
target_link_libraries(shardgrad_kernels PUBLIC Threads::Threads)

file(GLOB test_sources CONFIGURE_DEPENDS ../backends/*.cpp)
add_executable(test_kernels EXCLUDE_FROM_ALL ${test_sources} ../support/collectives.cpp
               ../support/main.cpp)
shardgrad_configure(test_kernels)
shardgrad_use_internals(test_kernels)
target_compile_definitions(test_kernels PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_compile_options(test_kernels PRIVATE -Og)
target_link_libraries(test_kernels PRIVATE shardgrad_kernels doctest::doctest)
