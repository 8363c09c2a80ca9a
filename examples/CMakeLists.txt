foreach(program train_mlp train_cnn train_gpt classify dump_graph)
  shardgrad_add_program(${program})
endforeach()

# The program takes the name that its build folder would have.
add_subdirectory(llm llm_parts)

add_executable(show_sharding show_sharding.cpp)
shardgrad_configure(show_sharding)
target_link_libraries(show_sharding PRIVATE example_support)

add_executable(train_in_eigen train_in_eigen.cpp)
shardgrad_configure(train_in_eigen)
target_include_directories(train_in_eigen SYSTEM PRIVATE ${SHARDGRAD_EIGEN_INCLUDE_DIR})
target_link_libraries(train_in_eigen PRIVATE shardgrad::shardgrad)

add_executable(own_op own_op.cpp)
shardgrad_configure(own_op)
target_link_libraries(own_op PRIVATE shardgrad::shardgrad)
if(SHARDGRAD_CUDA)
  add_executable(own_op_gpu own_op.cpp own_op.cu)
  shardgrad_configure(own_op_gpu)
  target_compile_definitions(own_op_gpu PRIVATE EXAMPLES_HAVE_CUDA)
  # CMake before 3.25.2 does not know that nvcc has C++20.
  target_compile_options(own_op_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>")
  target_link_libraries(own_op_gpu PRIVATE shardgrad::cuda)
endif()

# The programs that draw need no data, so each test is a command and a pattern for its output.
if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  enable_testing()
  add_test(NAME train_in_eigen COMMAND train_in_eigen)  # It fails unless it has learnt.
  add_test(NAME own_op COMMAND own_op)  # So does this.
  function(shardgrad_test_drawing name pattern)
    add_test(NAME viz_${name} COMMAND ${ARGN})
    set_tests_properties(viz_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${pattern}")
  endfunction()
  shardgrad_test_drawing(placements "device 3 - partial sum of tensor.:, 3:."
    show_sharding --mesh "dp = 2, tp=2" --placements "p Sharded(axis=-1)" --shape "(6 5)")
  shardgrad_test_drawing(xla "devices 0,2 .* devices 1,3"
    show_sharding --xla "{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dim_replicate}")
  shardgrad_test_drawing(xla_order "ids in XLA are 0,3,1,2"
    show_sharding --xla "{devices=[2,2]0,3,1,2}")
  shardgrad_test_drawing(bad_placement "error: --placements takes"
    show_sharding --mesh x=2 --placements Q --shape 4)
  shardgrad_test_drawing(markdown "^```mermaid\nflowchart TD.*all_reduce along tp.*\n```\n$"
    dump_graph --model MLP --mesh tp=2 --markdown)
endif()
