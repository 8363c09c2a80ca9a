# A user's project, which knows only the installed package. .ci/run builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(uses_shardgrad LANGUAGES CXX)

find_package(shardgrad REQUIRED)

add_executable(first_program first_program.cpp)
target_link_libraries(first_program PRIVATE shardgrad::shardgrad)

# The runners of the conformance suites, which are kept outside this repository.
set(CONFORMANCE_DIR "" CACHE PATH "The folder that holds ops.cpp and op_sharding.cpp")
if(CONFORMANCE_DIR)
  foreach(suite ops op_sharding)
    add_executable(conformance_${suite} ${CONFORMANCE_DIR}/${suite}.cpp)
    target_compile_options(conformance_${suite} PRIVATE -Wno-unused-result)
    target_link_libraries(conformance_${suite} PRIVATE shardgrad::cuda)
  endforeach()
endif()
