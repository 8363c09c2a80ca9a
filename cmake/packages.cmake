# `cpack` in the build folder makes a .tar.gz of the installed tree, and `cpack -G DEB` a .deb.
set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_VENDOR shardgrad)
set(CPACK_PACKAGE_CONTACT shardgrad)
set(CPACK_PACKAGE_FILE_NAME
    shardgrad-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES ^${PROJECT_SOURCE_DIR}/build/ /[.]git/)
set(CPACK_VERBATIM_VARIABLES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The libraries, their headers and their CMake package.")
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ${BUILD_SHARED_LIBS})

include(CPack)
