add_executable(step step.cpp)
shardgrad_configure(step)
target_compile_definitions(step PRIVATE SHARDGRAD_VERSION="${PROJECT_VERSION}")
target_link_libraries(step PRIVATE example_support)
