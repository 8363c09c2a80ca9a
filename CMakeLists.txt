cmake_minimum_required(VERSION 3.22)
project(shardgrad VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Tensors with autograd, sharded over a mesh of devices")

option(SHARDGRAD_BUILD_PROGRAMS "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTING "Build the tests" ON)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
  endif()
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     backends/api/*.cpp backends/cpu/*.cpp framework/*.cpp ops/*.cpp viz/*.cpp)
shardgrad_add_library(shardgrad shardgrad ${core_sources})
target_link_libraries(shardgrad PRIVATE Threads::Threads)

include(cmake/cuda.cmake)

include(cmake/mpi.cmake)
include(cmake/install.cmake)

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
