add_executable(gpu_budget main.cpp workloads.cpp)
shardgrad_configure(gpu_budget)
shardgrad_use_internals(gpu_budget)
target_compile_options(gpu_budget PRIVATE -O0)
# At fixed addresses, which is how the symbol table names a kernel.
target_link_options(gpu_budget PRIVATE -no-pie)
target_link_libraries(gpu_budget PRIVATE example_support shardgrad_cuda_stand_in)
add_test(NAME gpu_budget COMMAND gpu_budget --check ${CMAKE_CURRENT_SOURCE_DIR}/limits.jsonl)
