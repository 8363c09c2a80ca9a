# The pretend CUDA runtime, cuBLAS and NCCL. Only the toolkit's headers are used.
add_library(stand_in STATIC
  arena.cpp calls.cpp costs.cpp cublas.cpp devices.cpp fiber.cpp graphs.cpp grid.cpp libraries.cpp
  memory.cpp nccl.cpp nccl_link.cpp nccl_requests.cpp nvrtc.cpp streams.cpp)
shardgrad_configure(stand_in)
target_compile_features(stand_in PUBLIC cxx_std_20)
target_include_directories(stand_in PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(stand_in SYSTEM PUBLIC
                           ${CUDAToolkit_INCLUDE_DIRS} ${SHARDGRAD_NCCL_INCLUDE_DIR})
target_link_libraries(stand_in PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(nvrtc.cpp PROPERTIES COMPILE_DEFINITIONS
  "HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";NVRTC_FOLDER=\"${CUDAToolkit_LIBRARY_DIR}\";SOURCE_FOLDER=\"${CMAKE_CURRENT_SOURCE_DIR}\";BUILD_FOLDER=\"${CMAKE_CURRENT_BINARY_DIR}\"")

# What shardgrad::cuda would be on those: the same sources, compiled as ordinary C++.
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/cuda/*.cu)
file(GLOB host_code CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/cuda/*.cpp)
list(FILTER host_code EXCLUDE REGEX "/(no_[a-z]+|cudnn_graph)\\.cpp$")
list(APPEND host_code cudnn.cpp cudnn_maths.cpp)  # In place of cudnn_graph.cpp.
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX
                            COMPILE_OPTIONS "-include;${CMAKE_CURRENT_SOURCE_DIR}/device_code.h")
set_source_files_properties(${PROJECT_SOURCE_DIR}/backends/cuda/nvrtc.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${shardgrad_nvrtc_folder}
                            COMPILE_DEFINITIONS "dlopen=stand_in_dlopen;dlsym=stand_in_dlsym")
add_library(shardgrad_cuda_stand_in STATIC ${kernels} ${host_code})
shardgrad_configure(shardgrad_cuda_stand_in)
shardgrad_use_internals(shardgrad_cuda_stand_in)
# -O1 is much quicker to build. A misaligned vector load, which a GPU refuses, becomes a trap.
target_compile_options(shardgrad_cuda_stand_in PRIVATE -O1 -Wno-unknown-pragmas
                       -fsanitize=alignment -fsanitize-undefined-trap-on-error)
target_link_libraries(shardgrad_cuda_stand_in PUBLIC shardgrad stand_in)
