find_package(doctest REQUIRED)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
shardgrad_configure(test_support)
shardgrad_use_internals(test_support)
target_link_libraries(test_support PUBLIC example_models doctest::doctest)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
# Only for the sources that need it: with a path among its flags, each clone compiles a source anew.
set_source_files_properties(ops/checkpoint_test.cpp ops/strategy_test.cpp viz/samples_test.cpp PROPERTIES
                            COMPILE_DEFINITIONS SHARDGRAD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Tests are many and run briefly, so they are compiled for build time.
target_compile_options(test_support PUBLIC -O0)

# One program for each suite: tests/<suite>/*.cpp. Those of `threads` use the whole library.
foreach(suite backends framework ops threads viz)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${suite}/*.cpp)
  add_executable(test_${suite} ${sources})
  shardgrad_configure(test_${suite})
  shardgrad_use_internals(test_${suite})
  target_link_libraries(test_${suite} PRIVATE test_support)
endforeach()
# Under ASan `ops` takes minutes, so it runs in three parts, side by side and first.
add_test(NAME ops COMMAND test_ops --source-file-exclude=*memory_test.cpp,*styles_test.cpp)
foreach(part memory styles)
  add_test(NAME ops.${part} COMMAND test_ops --source-file=*${part}_test.cpp)
endforeach()
foreach(suite backends framework threads viz)
  add_test(NAME ${suite} COMMAND test_${suite})
endforeach()

# A program of its own, so that the others load no CUDA library.
add_executable(test_no_gpu cuda/no_gpu_test.cpp)
shardgrad_configure(test_no_gpu)
shardgrad_use_internals(test_no_gpu)
target_link_libraries(test_no_gpu PRIVATE test_support shardgrad::cuda)
add_test(NAME no_gpu COMMAND test_no_gpu)
set_tests_properties(no_gpu PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1)

if(SHARDGRAD_BUILD_PROGRAMS)
  add_executable(test_tokenizer examples/tokenizer_test.cpp)
  shardgrad_configure(test_tokenizer)
  shardgrad_use_internals(test_tokenizer)
  target_link_libraries(test_tokenizer PRIVATE example_tokenizer test_support)
  add_test(NAME tokenizer COMMAND test_tokenizer)
endif()

add_subdirectory(cuda)
add_subdirectory(fuzz)
add_subdirectory(interop)
if(TARGET shardgrad::mpi)
  add_subdirectory(mpi)
endif()
add_subdirectory(manual)
add_test(NAME includes COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
                               -P ${CMAKE_CURRENT_SOURCE_DIR}/includes.cmake)

if(SHARDGRAD_BUILD_PROGRAMS)
  find_package(ZLIB REQUIRED)
  add_executable(test_examples examples/exif_test.cpp examples/programs_test.cpp)
  shardgrad_configure(test_examples)
  shardgrad_use_internals(test_examples)
  target_compile_definitions(test_examples PRIVATE SHARDGRAD_BINARY_DIR="${PROJECT_BINARY_DIR}")
  target_include_directories(test_examples SYSTEM PRIVATE ${SHARDGRAD_STB_INCLUDE_DIR})
  target_link_libraries(test_examples PRIVATE example_support test_support ZLIB::ZLIB)
  add_dependencies(test_examples train_mlp train_cnn train_gpt classify step)
  add_test(NAME examples COMMAND test_examples)

  add_executable(test_llm examples/llm_settings_test.cpp examples/llm_test.cpp
                 examples/llm_plan_test.cpp)
  shardgrad_configure(test_llm)
  shardgrad_use_internals(test_llm)
  target_compile_definitions(test_llm PRIVATE SHARDGRAD_BINARY_DIR="${PROJECT_BINARY_DIR}"
                             SHARDGRAD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(test_llm PRIVATE example_llm test_support)
  add_dependencies(test_llm llm)
  add_test(NAME llm COMMAND test_llm)
endif()
