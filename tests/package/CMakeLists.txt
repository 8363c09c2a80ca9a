# A user's project, which knows only the installed package. .ci/run builds and runs it.
cmake_minimum_required(VERSION 3.22)
project(uses_shardgrad LANGUAGES CXX)

find_package(shardgrad REQUIRED)

add_executable(first_program first_program.cpp)
target_link_libraries(first_program PRIVATE shardgrad::shardgrad)

# The runners of the conformance suites, which are kept outside this repository.
set(CONFORMANCE_DIR "" CACHE PATH "The folder that holds ops.cpp and op_sharding.cpp")
set(STAND_IN_DIR "" CACHE PATH "The build folder of tests/cuda/stand_in, to run ops.cpp on that too")
if(CONFORMANCE_DIR)
  foreach(suite ops op_sharding)
    add_library(${suite} OBJECT ${CONFORMANCE_DIR}/${suite}.cpp)
    target_compile_options(${suite} PRIVATE -Wno-unused-result)
    target_link_libraries(${suite} PUBLIC shardgrad::shardgrad)
    add_executable(conformance_${suite})
    target_link_libraries(conformance_${suite} PRIVATE ${suite} shardgrad::cuda)
  endforeach()
  if(STAND_IN_DIR)
    add_executable(conformance_ops_on_stand_in)
    target_link_libraries(conformance_ops_on_stand_in PRIVATE ops
      ${STAND_IN_DIR}/libshardgrad_cuda_stand_in.a ${STAND_IN_DIR}/libstand_in.a)
  endif()
endif()
