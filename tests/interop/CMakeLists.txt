# For scripts/check_file_formats.py, which needs Python and so is not one of the tests.
add_executable(copy_tensor_file EXCLUDE_FROM_ALL copy_tensor_file.cpp)
shardgrad_configure(copy_tensor_file)
target_link_libraries(copy_tensor_file PRIVATE shardgrad::shardgrad)
