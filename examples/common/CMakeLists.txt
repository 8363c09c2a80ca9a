# The models and their parallel styles. The tests use them too, so they need only the library.
add_library(example_models STATIC models.cpp styles.cpp)
shardgrad_configure(example_models)
target_include_directories(example_models PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(example_models PUBLIC shardgrad::shardgrad)

if(NOT SHARDGRAD_BUILD_PROGRAMS)
  return()
endif()

find_package(CLI11 REQUIRED)
find_package(ZLIB REQUIRED)

# What the programs share.
add_library(example_support STATIC
            fashion_mnist.cpp flags.cpp gpt2_folder.cpp job.cpp language.cpp resuming.cpp
            terminal.cpp)
shardgrad_configure(example_support)
target_include_directories(example_support SYSTEM PRIVATE ${SHARDGRAD_JSON_INCLUDE_DIR})
target_link_libraries(example_support PUBLIC example_models PRIVATE CLI11::CLI11 ZLIB::ZLIB)
if(TARGET shardgrad::mpi)
  target_link_libraries(example_support PRIVATE shardgrad::mpi)
  set_source_files_properties(job.cpp PROPERTIES COMPILE_DEFINITIONS EXAMPLES_HAVE_MPI)
endif()
# These run once and instantiate large headers, so they are compiled for build time.
set_source_files_properties(flags.cpp gpt2_folder.cpp PROPERTIES COMPILE_OPTIONS -O0)
