add_executable(step step.cpp)
shardgrad_configure(step)
target_compile_definitions(step PRIVATE SHARDGRAD_VERSION="${PROJECT_VERSION}")
target_link_libraries(step PRIVATE example_support)

add_executable(styles_table styles_table.cpp)
shardgrad_configure(styles_table)
target_link_libraries(styles_table PRIVATE example_support)

add_subdirectory(micro)
