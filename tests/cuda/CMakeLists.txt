# The tests that any GPU can run. They are compiled once, and linked with each back end.
add_library(gpu_tests OBJECT main.cpp compiled_test.cpp cudnn_test.cpp fused_test.cpp
            memory_test.cpp ops_test.cpp paths_test.cpp training_test.cpp tuned_test.cpp
            estimate_test.cpp pipeline_test.cpp split_sequence_test.cpp
            ../ops/op_cases.cpp ../ops/sweep.cpp)
shardgrad_configure(gpu_tests)
shardgrad_use_internals(gpu_tests)
target_link_libraries(gpu_tests PUBLIC test_support)
set(skipped 77)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS SHARDGRAD_SKIPPED=${skipped})

add_executable(test_gpu)
target_link_libraries(test_gpu PRIVATE gpu_tests shardgrad::cuda)
add_test(NAME gpu COMMAND test_gpu)
set_tests_properties(gpu PROPERTIES SKIP_RETURN_CODE ${skipped})

if(SHARDGRAD_CUDA)
  add_executable(test_disk_cache disk_cache_test.cpp ../support/main.cpp)
  shardgrad_configure(test_disk_cache)
  shardgrad_use_internals(test_disk_cache)
  target_sources(test_disk_cache PRIVATE ${PROJECT_SOURCE_DIR}/backends/cuda/disk_cache.cpp)
  target_link_libraries(test_disk_cache PRIVATE shardgrad doctest::doctest)
  add_test(NAME disk_cache COMMAND test_disk_cache)
endif()

if(shardgrad_has_cudnn AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_subdirectory(cudnn_plans)
endif()

if(NOT SHARDGRAD_CUDA OR NOT SHARDGRAD_NCCL_INCLUDE_DIR OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  return()
endif()

add_subdirectory(stand_in)

add_executable(test_stand_in stand_in_test.cpp ../support/main.cpp)
shardgrad_configure(test_stand_in)
target_compile_options(test_stand_in PRIVATE -O0 -fsanitize=alignment
                       -fsanitize-undefined-trap-on-error)
target_link_libraries(test_stand_in PRIVATE stand_in doctest::doctest)
add_test(NAME stand_in COMMAND test_stand_in)

add_executable(test_cuda_on_stand_in costs_test.cpp cudnn_calls_test.cpp graphs_test.cpp
               hooks_test.cpp nccl_test.cpp scale_test.cpp)
shardgrad_configure(test_cuda_on_stand_in)
shardgrad_use_internals(test_cuda_on_stand_in)
target_link_libraries(test_cuda_on_stand_in PRIVATE gpu_tests shardgrad_cuda_stand_in)
foreach(suite ops tuned fused compiled graphs cudnn training memory calls costs)
  add_test(NAME stand_in_${suite} COMMAND test_cuda_on_stand_in --test-suite=${suite})
endforeach()
add_test(NAME stand_in_start COMMAND test_cuda_on_stand_in --no-skip --test-suite=start)
add_test(NAME stand_in_no_nvrtc COMMAND test_cuda_on_stand_in --no-skip "--test-case=without NVRTC*")
set_tests_properties(stand_in_start stand_in_no_nvrtc PROPERTIES
                     FAIL_REGULAR_EXPRESSION "test cases: +0 ")
# As with a toolkit that only the program's RUNPATH names.
set(loader /lib64/ld-linux-x86-64.so.2)
if(EXISTS ${loader} AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_test(NAME stand_in_unlisted_toolkit COMMAND ${loader} --inhibit-cache
           $<TARGET_FILE:test_cuda_on_stand_in> "--test-case=NVRTC gives*")
  set_tests_properties(stand_in_unlisted_toolkit PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endif()
foreach(peer crashed silent stuck stalled failing)
  add_test(NAME stand_in_${peer}_peer
           COMMAND test_cuda_on_stand_in --no-skip "--test-case=a ${peer} peer*")
  set_tests_properties(stand_in_${peer}_peer PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endforeach()

if(SHARDGRAD_BUILD_PROGRAMS)
  add_subdirectory(budget)
  add_executable(step_on_stand_in)
  target_link_libraries(step_on_stand_in PRIVATE step_main example_gpu_job shardgrad_cuda_stand_in)
  add_test(NAME stand_in_step
           COMMAND step_on_stand_in tiny --device GPU --devices 2 --seconds 0)
  set_tests_properties(stand_in_step PROPERTIES
                       PASS_REGULAR_EXPRESSION "\"device\": \"gpu\".*\"second_loss\": [0-9]")
  add_test(NAME step_without_gpu COMMAND step tiny --device gpu)
  set_tests_properties(step_without_gpu PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1
                       PASS_REGULAR_EXPRESSION "error: gpu.0.*CUDA")

  add_executable(train_gpt_on_stand_in)
  target_link_libraries(train_gpt_on_stand_in PRIVATE
                        train_gpt_main example_gpu_job shardgrad_cuda_stand_in)
  add_test(NAME stand_in_train_gpt COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_train_gpt.sh
                                           $<TARGET_FILE:train_gpt_on_stand_in>)

  # The example's own kernel, with its launch spelled as the stand-in's.
  set(example ${PROJECT_SOURCE_DIR}/examples/own_op)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${example}.cu)
  file(READ ${example}.cu kernel)
  string(REGEX REPLACE "([a-z_]+)<<<([^>]*), 0, stream>>>\\("
         "shardgrad::detail::cuda::launch(\\1, \\2, stream, " kernel "${kernel}")
  file(CONFIGURE OUTPUT own_op_kernel.cpp
       CONTENT "#include \"tests/cuda/stand_in/device_code.h\"\n@kernel@" @ONLY)
  add_executable(own_op_on_stand_in ${example}.cpp ${CMAKE_CURRENT_BINARY_DIR}/own_op_kernel.cpp)
  shardgrad_configure(own_op_on_stand_in)
  target_compile_definitions(own_op_on_stand_in PRIVATE EXAMPLES_HAVE_CUDA)
  target_link_libraries(own_op_on_stand_in PRIVATE shardgrad_cuda_stand_in)
  add_test(NAME stand_in_own_op COMMAND own_op_on_stand_in)

  add_executable(llm_on_stand_in)
  target_link_libraries(llm_on_stand_in PRIVATE llm_main example_gpu_job shardgrad_cuda_stand_in)
  add_test(NAME stand_in_llm COMMAND test_llm --no-skip --test-case=*elsewhere)
endif()
