# The library uses only the headers of its dependencies, and only in its own sources, so a program
# that links with it needs none of them.
find_package(Threads REQUIRED)

add_library(shardgrad_dependencies INTERFACE)

# Sets SHARDGRAD_<name>_INCLUDE_DIR to the folder that holds `header`: that of the sources in
# FETCHCONTENT_SOURCE_DIR_SHARDGRAD_<name>, or else an installed one, or else that of a download.
function(shardgrad_find_headers name header repository tag)
  set(result SHARDGRAD_${name}_INCLUDE_DIR)
  if(NOT FETCHCONTENT_SOURCE_DIR_SHARDGRAD_${name})
    find_path(${result} ${header} PATH_SUFFIXES ${ARGN})
    if(${result})
      return()
    endif()
    message(STATUS "shardgrad: ${header} is not installed, so it comes from ${repository}")
  endif()

  # The name is ours, so that a parent can fetch the same project for itself. SOURCE_SUBDIR names
  # no folder, so that the project's own CMakeLists.txt is not run.
  include(FetchContent)
  string(TOLOWER shardgrad_${name} content)
  FetchContent_Declare(${content} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                       SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(${content})
  foreach(folder "${${content}_SOURCE_DIR}/include" "${${content}_SOURCE_DIR}")
    if(EXISTS "${folder}/${header}")
      set(${result} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "shardgrad: the sources in ${${content}_SOURCE_DIR} have no ${header}")
endfunction()

# The tags are the versions in Debian 12.
shardgrad_find_headers(EIGEN Eigen/Core https://gitlab.com/libeigen/eigen.git 3.4.0 eigen3)
shardgrad_find_headers(FMT fmt/core.h https://github.com/fmtlib/fmt.git 9.1.0)
shardgrad_find_headers(HIGHWAY hwy/highway.h https://github.com/google/highway.git 1.0.3)
shardgrad_find_headers(JSON nlohmann/json.hpp https://github.com/nlohmann/json.git v3.11.2)
shardgrad_find_headers(PROTOZERO protozero/pbf_reader.hpp
                       https://github.com/mapbox/protozero.git v1.7.1)

foreach(name EIGEN FMT HIGHWAY JSON PROTOZERO)
  target_include_directories(shardgrad_dependencies SYSTEM INTERFACE
                             ${SHARDGRAD_${name}_INCLUDE_DIR})
endforeach()
