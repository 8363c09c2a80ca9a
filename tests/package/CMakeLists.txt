# A user's project, which finds the installed package or fetches the sources. .ci/run and
# scripts/check_embedding.sh build and run it.
cmake_minimum_required(VERSION 3.22)
project(uses_shardgrad LANGUAGES CXX)

set(GIT_URL "" CACHE STRING "A repository of shardgrad, to fetch it rather than find it")
set(GIT_TAG main CACHE STRING "The commit to fetch")
option(ENABLE_CUDA "Be a project that has CUDA code of its own" OFF)

enable_testing()
if(ENABLE_CUDA)
  enable_language(CUDA)
endif()

if(GIT_URL)
  include(FetchContent)
  include(parent_settings.cmake)
  FetchContent_Declare(shardgrad GIT_REPOSITORY ${GIT_URL} GIT_TAG ${GIT_TAG})
  record_settings(settings_before)
  FetchContent_MakeAvailable(shardgrad)
  require_same_settings(settings_before)
  require_only_libraries(${shardgrad_SOURCE_DIR})
else()
  find_package(shardgrad REQUIRED)
endif()

add_executable(first_program first_program.cpp)
target_link_libraries(first_program PRIVATE shardgrad::shardgrad)
add_test(NAME first_program COMMAND first_program)
install(TARGETS first_program)

# Every library, linked into a shared one of the user's.
add_library(plugin SHARED plugin.cpp)
target_link_libraries(plugin PRIVATE shardgrad::cuda)
if(TARGET shardgrad::mpi)
  target_link_libraries(plugin PRIVATE shardgrad::mpi)
  target_compile_definitions(plugin PRIVATE HAVE_MPI)
endif()
add_executable(plugin_host plugin_host.cpp)
target_link_libraries(plugin_host PRIVATE plugin)
add_test(NAME plugin COMMAND plugin_host)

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
