# Adds cuDNN to shardgrad::cuda, if it and its header-only frontend are found, and then sets
# shardgrad_has_cudnn.
set(shardgrad_has_cudnn OFF)
if(SHARDGRAD_CUDNN)
  set(cudnn_roots ${CUDNN_ROOT} $ENV{CUDNN_ROOT} ${toolkit_root})
  find_path(SHARDGRAD_CUDNN_INCLUDE_DIR cudnn.h HINTS ${cudnn_roots} ${CUDAToolkit_INCLUDE_DIRS}
            PATH_SUFFIXES include)
  find_library(SHARDGRAD_CUDNN_LIBRARY cudnn HINTS ${cudnn_roots} ${CUDAToolkit_LIBRARY_DIR}
               PATH_SUFFIXES lib lib64)
  # The hint is where scripts/install_cudnn_frontend.sh puts it.
  find_path(SHARDGRAD_CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h
            HINTS ${PROJECT_SOURCE_DIR}/build/cudnn-frontend/include)
endif()

# Sets `result` to major.minor, from the header's macros. 0 if there is no such header.
function(shardgrad_read_version result header prefix)
  set(${result} 0 PARENT_SCOPE)
  if(EXISTS ${header})
    file(STRINGS ${header} lines REGEX "^#define ${prefix}_(MAJOR|MINOR)(_VERSION)? ")
    string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
    list(JOIN numbers . version)
    set(${result} ${version} PARENT_SCOPE)
  endif()
endfunction()

# Older ones are not tried: the frontend knows of wrong results in several.
shardgrad_read_version(cudnn_version ${SHARDGRAD_CUDNN_INCLUDE_DIR}/cudnn_version.h CUDNN)
shardgrad_read_version(frontend_version
  ${SHARDGRAD_CUDNN_FRONTEND_INCLUDE_DIR}/cudnn_frontend_version.h CUDNN_FRONTEND)
if(NOT SHARDGRAD_CUDNN OR NOT SHARDGRAD_CUDNN_LIBRARY OR NOT CUDA_nvrtc_LIBRARY
   OR cudnn_version VERSION_LESS 9.12 OR frontend_version VERSION_LESS 1.35)
  message(STATUS "shardgrad: without cuDNN 9.12 and its frontend 1.35, "
                 "attention and convolution use our own kernels")
  target_sources(shardgrad_cuda PRIVATE backends/cuda/no_cudnn.cpp)
  return()
endif()

set(shardgrad_has_cudnn ON)
target_sources(shardgrad_cuda PRIVATE backends/cuda/cudnn_graph.cpp)
# Most of the frontend runs once for each shape, so it is compiled for build time.
set_source_files_properties(backends/cuda/cudnn_graph.cpp PROPERTIES
  COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB COMPILE_OPTIONS -O0)
# Not for nvcc: ccache cannot make the path in its -isystem= relative, so each clone would start cold.
target_include_directories(shardgrad_cuda SYSTEM PRIVATE ${SHARDGRAD_CUDNN_INCLUDE_DIR}
  $<$<COMPILE_LANGUAGE:CXX>:${SHARDGRAD_CUDNN_FRONTEND_INCLUDE_DIR}>)
# The frontend calls NVRTC. CMake's target for that would bring the driver's library.
target_link_libraries(shardgrad_cuda PRIVATE ${SHARDGRAD_CUDNN_LIBRARY} ${CUDA_nvrtc_LIBRARY})
