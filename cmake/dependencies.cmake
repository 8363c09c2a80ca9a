# The library uses only the headers of its dependencies, and only in its own sources, so a program
# that links with it needs none of them.
find_package(Threads REQUIRED)

add_library(shardgrad_dependencies INTERFACE)

function(shardgrad_use_headers name header)
  find_path(SHARDGRAD_${name}_INCLUDE_DIR ${header} PATH_SUFFIXES ${ARGN} REQUIRED)
  target_include_directories(shardgrad_dependencies SYSTEM INTERFACE
                             ${SHARDGRAD_${name}_INCLUDE_DIR})
endfunction()

shardgrad_use_headers(EIGEN Eigen/Core eigen3)
shardgrad_use_headers(FMT fmt/core.h)
shardgrad_use_headers(HIGHWAY hwy/highway.h)
shardgrad_use_headers(JSON nlohmann/json.hpp)
shardgrad_use_headers(PROTOZERO protozero/pbf_reader.hpp)
