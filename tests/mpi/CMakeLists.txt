# The sweeps of the other suites run here again, on meshes that span processes.
add_executable(test_mpi main.cpp collectives_test.cpp estimate_test.cpp materialize_test.cpp
               search_test.cpp training_test.cpp
               pipeline_test.cpp ../framework/reshard_test.cpp
               ../ops/op_cases.cpp ../ops/random_programs_test.cpp
               ../ops/random_programs/lockstep.cpp ../ops/random_programs/program.cpp
               ../ops/random_programs/op_steps.cpp ../ops/random_programs/runtime_steps.cpp
               ../ops/random_programs/rerun.cpp ../ops/accumulate_guard_test.cpp ../ops/prefetch_test.cpp
               ../ops/experts_test.cpp ../ops/mixed_styles_test.cpp
               ../ops/split_sequence_test.cpp ../ops/sweep.cpp ../ops/sweep_test.cpp)
shardgrad_configure(test_mpi)
shardgrad_use_internals(test_mpi)
target_link_libraries(test_mpi PRIVATE test_support shardgrad::mpi)

add_executable(test_mpi_disagreement compiled_failure_test.cpp disagreement_test.cpp)
shardgrad_configure(test_mpi_disagreement)
shardgrad_use_internals(test_mpi_disagreement)
target_link_libraries(test_mpi_disagreement PRIVATE test_support shardgrad::mpi MPI::MPI_CXX)

add_executable(mpi_scenario scenario.cpp)
shardgrad_configure(mpi_scenario)
target_compile_options(mpi_scenario PRIVATE -O0)
target_link_libraries(mpi_scenario PRIVATE shardgrad::mpi MPI::MPI_CXX)

function(shardgrad_test_mpi name)
  # Open MPI's settings for more processes than cores, as root, on this machine alone. It leaks
  # at exit, from plug-ins that it has unloaded, so no suppression could name them. Version 5 reads the
  # PRTE_ settings.
  set(one_machine
      OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
      OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_pml=ob1
      OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo LSAN_OPTIONS=detect_leaks=0
      PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
      PRTE_MCA_hwloc_default_binding_policy=none)
  add_test(NAME mpi_${name} COMMAND ${ARGN})
  set_tests_properties(mpi_${name} PROPERTIES ENVIRONMENT "${one_machine}" TIMEOUT 600 PROCESSORS 2)
endfunction()

set(mpirun ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG})
foreach(count 2 3 4)
  shardgrad_test_mpi(on_${count} ${mpirun} ${count} $<TARGET_FILE:test_mpi>
    "--test-case=mpi:*,any layout becomes*,*answers on any layout,random programs*")
  set_property(TEST mpi_on_${count} APPEND PROPERTY ENVIRONMENT
               SHARDGRAD_PROGRAMS=150 SHARDGRAD_PROGRAM_SEED=${count}000)
  shardgrad_test_mpi(disagreement_on_${count} ${mpirun} ${count}
                     $<TARGET_FILE:test_mpi_disagreement>)
endforeach()

set(scenario $<TARGET_FILE:mpi_scenario>)
set(must_fail ${CMAKE_CURRENT_SOURCE_DIR}/check_failure.sh)
shardgrad_test_mpi(host ${mpirun} 2 ${scenario} host)
shardgrad_test_mpi(late ${mpirun} 2 ${scenario} late)
shardgrad_test_mpi(caught ${mpirun} 3 ${scenario} caught)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  shardgrad_test_mpi(unlike ${mpirun} 1 env SHARDGRAD_ISA=avx2 ${scenario} unlike :
                     ${MPIEXEC_NUMPROC_FLAG} 1 env -u SHARDGRAD_ISA ${scenario} unlike)
endif()
shardgrad_test_mpi(throw ${must_fail} "error: the mishap" ${mpirun} 3 ${scenario} throw)
shardgrad_test_mpi(kill ${must_fail} "signal 9" ${mpirun} 3 ${scenario} kill)
shardgrad_test_mpi(linger ${must_fail} "process 1 failed" ${mpirun} 2 ${scenario} linger)
shardgrad_test_mpi(quit ${must_fail} "process 0 ended" ${mpirun} 2 ${scenario} quit)

if(TARGET shardgrad_cuda_stand_in)
  add_executable(test_mpi_on_stand_in gpus_test.cpp)
  shardgrad_configure(test_mpi_on_stand_in)
  shardgrad_use_internals(test_mpi_on_stand_in)
  target_link_libraries(test_mpi_on_stand_in PRIVATE
                        test_support shardgrad_cuda_stand_in shardgrad::mpi MPI::MPI_CXX)
  function(shardgrad_test_mpi_gpus name count cases)
    shardgrad_test_mpi(gpus_${name} ${mpirun} ${count} $<TARGET_FILE:test_mpi_on_stand_in>
                       "--test-case=${cases}")
    set_tests_properties(mpi_gpus_${name} PROPERTIES FAIL_REGULAR_EXPRESSION "test cases: +0 ")
  endfunction()
  shardgrad_test_mpi_gpus(on_2 2 "any:*,two:*")
  shardgrad_test_mpi_gpus(on_4 4 "any:*")
  shardgrad_test_mpi_gpus(throw 4 "throw:*")
  shardgrad_test_mpi_gpus(launches 4 "launches:*")
  foreach(mishap quit early differ label)
    shardgrad_test_mpi_gpus(${mishap} 2 "${mishap}:*")
  endforeach()

  if(SHARDGRAD_BUILD_PROGRAMS)
    shardgrad_test_mpi(gpus_example ${CMAKE_CURRENT_SOURCE_DIR}/check_gpu_example.sh
                       $<TARGET_FILE:train_gpt_on_stand_in> ${MPIEXEC_EXECUTABLE})
  endif()
endif()

add_test(NAME killed_saves COMMAND ${PROJECT_SOURCE_DIR}/scripts/check_saves.sh kill ${scenario})
add_test(NAME full_disk COMMAND ${PROJECT_SOURCE_DIR}/scripts/check_saves.sh full ${scenario})
set_tests_properties(full_disk PROPERTIES SKIP_RETURN_CODE 77)

if(SHARDGRAD_BUILD_PROGRAMS)
  shardgrad_test_mpi(examples ${CMAKE_CURRENT_SOURCE_DIR}/check_examples.sh
                     $<TARGET_FILE_DIR:train_gpt> ${MPIEXEC_EXECUTABLE})
  shardgrad_test_mpi(llm test_llm --no-skip --test-case=*elsewhere)
  set_property(TEST mpi_llm APPEND PROPERTY ENVIRONMENT
               "LAUNCHER=${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2")
endif()
