# shardgrad::mpi, if MPI is installed. -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON leaves it out.
if(PROJECT_IS_TOP_LEVEL)
  set(MPI_CXX_SKIP_MPICXX ON)  # FindMPI caches its effect, which would reach a parent's own use.
endif()
find_package(MPI COMPONENTS CXX)
if(NOT MPI_CXX_FOUND)
  return()
endif()

file(GLOB mpi_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/mpi/*.cpp)
shardgrad_add_library(shardgrad_mpi mpi ${mpi_sources})
target_compile_definitions(shardgrad_mpi PRIVATE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX _MPICC_H)
target_link_libraries(shardgrad_mpi PUBLIC shardgrad
                      PRIVATE Threads::Threads $<BUILD_INTERFACE:MPI::MPI_CXX>)
# The installed target names the very libraries that it was compiled for: MPIs differ in their ABI,
# and so a project that does not link with it never has to find one.
foreach(library IN LISTS MPI_CXX_LIBRARIES)
  target_link_libraries(shardgrad_mpi PRIVATE $<INSTALL_INTERFACE:${library}>)
endforeach()
