# The real cuDNN plans our graphs for an H100 that h100.json describes, on a mock of the driver.
# CUDAToolkit_LIBRARY_DIR is wherever cudart was found, which may be outside the toolkit.
cmake_path(GET CUDA_nvrtc_LIBRARY PARENT_PATH toolkit_libraries)
find_file(SHARDGRAD_DRIVER_STUB libcuda.so NO_DEFAULT_PATH PATH_SUFFIXES stubs
          PATHS ${toolkit_libraries} ${CUDAToolkit_LIBRARY_DIR})
if(NOT SHARDGRAD_DRIVER_STUB)
  message(STATUS "shardgrad: without the toolkit's stub of the driver, cuDNN's plans are not tested")
  return()
endif()

execute_process(COMMAND ${CMAKE_NM} -D --defined-only ${SHARDGRAD_DRIVER_STUB}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " cu[A-Za-z0-9_]+" aliases "${symbols}")
list(FILTER aliases EXCLUDE REGEX "^ cuLibrary(LoadData|GetKernel)$")
list(TRANSFORM aliases REPLACE "^ (.+)" "LINKER:--defsym=\\1=refuse")

# The mock has this folder to itself, so that it never hides a real driver from another program.
add_library(no_driver MODULE no_driver.cpp)
shardgrad_configure(no_driver)
set_target_properties(no_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
target_link_options(no_driver PRIVATE ${aliases})

add_executable(test_cudnn_plans plans_test.cpp ../../support/main.cpp)
shardgrad_configure(test_cudnn_plans)
shardgrad_use_internals(test_cudnn_plans)
target_compile_options(test_cudnn_plans PRIVATE -O0)
target_compile_definitions(test_cudnn_plans PRIVATE DEVICE="${CMAKE_CURRENT_SOURCE_DIR}/h100.json")
target_include_directories(test_cudnn_plans SYSTEM PRIVATE
                           ${CUDAToolkit_INCLUDE_DIRS} ${SHARDGRAD_CUDNN_INCLUDE_DIR})
target_link_libraries(test_cudnn_plans PRIVATE shardgrad::cuda doctest::doctest)
add_dependencies(test_cudnn_plans no_driver)
add_test(NAME cudnn_plans COMMAND test_cudnn_plans)
cmake_path(GET SHARDGRAD_CUDNN_LIBRARY PARENT_PATH cudnn_folder)
set_tests_properties(cudnn_plans PROPERTIES ENVIRONMENT
  "LD_LIBRARY_PATH=$<TARGET_FILE_DIR:no_driver>:${cudnn_folder}:${toolkit_libraries}")
