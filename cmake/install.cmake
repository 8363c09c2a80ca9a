include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardgrad)
install(DIRECTORY include/shardgrad TYPE INCLUDE)
install(EXPORT shardgrad-targets NAMESPACE shardgrad:: DESTINATION ${package_dir})
configure_package_config_file(cmake/shardgrad-config.cmake.in shardgrad-config.cmake
                              INSTALL_DESTINATION ${package_dir})
# A program written for one release works with every later one.
write_basic_package_version_file(shardgrad-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardgrad-config.cmake
              ${PROJECT_BINARY_DIR}/shardgrad-config-version.cmake
        DESTINATION ${package_dir})
