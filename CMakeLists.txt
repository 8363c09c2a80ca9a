cmake_minimum_required(VERSION 3.22)
set(shardgrad_version 0.1.0)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(shardgrad VERSION ${shardgrad_version} LANGUAGES CXX
          DESCRIPTION "Tensors with autograd, sharded over a mesh of devices")
else()
  # A parent that has no version would be given ours, and CPack would name its packages by it.
  project(shardgrad LANGUAGES CXX)
endif()

option(SHARDGRAD_BUILD_PROGRAMS "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SHARDGRAD_INSTALL "Install the libraries and their headers" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTING "Build the tests" ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
  endif()
endif()

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     backends/base/*.cpp backends/api/*.cpp backends/queue/*.cpp backends/cpu/*.cpp
     backends/meta/*.cpp framework/*.cpp ops/*.cpp viz/*.cpp)
shardgrad_add_library(shardgrad shardgrad ${core_sources})
# The asan preset sets this: with nothing inlined, ASan makes the tests several times slower.
target_compile_options(shardgrad PRIVATE ${SHARDGRAD_CORE_OPTIONS})
target_link_libraries(shardgrad PRIVATE Threads::Threads)

include(cmake/cuda.cmake)
include(cmake/mpi.cmake)
if(SHARDGRAD_INSTALL)
  include(cmake/install.cmake)
  if(PROJECT_IS_TOP_LEVEL)
    include(cmake/packages.cmake)
  endif()
endif()

if(SHARDGRAD_BUILD_PROGRAMS OR (PROJECT_IS_TOP_LEVEL AND BUILD_TESTING))
  add_subdirectory(examples/common)
endif()
if(SHARDGRAD_BUILD_PROGRAMS)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
if(PROJECT_IS_TOP_LEVEL AND CMAKE_CROSSCOMPILING)
  add_subdirectory(tests/kernels)
endif()
