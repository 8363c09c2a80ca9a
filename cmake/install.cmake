include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

foreach(library shardgrad shardgrad_cuda shardgrad_mpi)
  if(TARGET ${library})
    # A shared library finds its siblings wherever the tree is moved, and CUDA or MPI where it is.
    set_target_properties(${library} PROPERTIES
      INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${library} EXPORT shardgrad-targets
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endif()
endforeach()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardgrad)
install(DIRECTORY include/shardgrad TYPE INCLUDE)
install(EXPORT shardgrad-targets NAMESPACE shardgrad:: DESTINATION ${package_dir})
configure_package_config_file(cmake/shardgrad-config.cmake.in shardgrad-config.cmake
                              INSTALL_DESTINATION ${package_dir})
# A program written for one release works with every later one.
write_basic_package_version_file(shardgrad-config-version.cmake
                                 VERSION ${shardgrad_version} COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardgrad-config.cmake
              ${PROJECT_BINARY_DIR}/shardgrad-config-version.cmake
        DESTINATION ${package_dir})
