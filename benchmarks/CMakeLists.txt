shardgrad_add_program(step)
target_compile_definitions(step_main PRIVATE SHARDGRAD_VERSION="${shardgrad_version}")

add_executable(styles_table styles_table.cpp)
shardgrad_configure(styles_table)
target_link_libraries(styles_table PRIVATE example_support)

add_subdirectory(micro)
