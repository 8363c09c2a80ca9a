find_package(benchmark QUIET)
if(NOT benchmark_FOUND OR NOT BUILD_TESTING)
  return()
endif()

add_executable(micro baselines.cpp compiled.cpp growth.cpp main.cpp measure.cpp)
shardgrad_configure(micro)
target_include_directories(micro SYSTEM PRIVATE ${SHARDGRAD_EIGEN_INCLUDE_DIR})
target_link_libraries(micro PRIVATE example_models benchmark::benchmark Threads::Threads)

# The library picks its instructions as it runs; Eigen has to be told. Its namespace is renamed so
# that the linker cannot mix these instantiations with the library's portable ones.
set(baseline_options -ffp-contract=fast -DEigen=BaselineEigen)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND baseline_options -mavx2 -mfma)
endif()
set_source_files_properties(baselines.cpp PROPERTIES COMPILE_OPTIONS "${baseline_options}")
