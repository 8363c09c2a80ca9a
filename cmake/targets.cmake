# The language level and the warnings of every target of ours. None of it reaches users' targets.
function(shardgrad_configure target)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wno-missing-field-initializers>"
    # g++ 12 reports an impossible overlap in "literal" + std::string.
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")
endfunction()

# Lets a target include the private headers, as "backends/api/backend.h".
function(shardgrad_use_internals target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM PRIVATE
    $<TARGET_PROPERTY:shardgrad_dependencies,INTERFACE_INCLUDE_DIRECTORIES>)
endfunction()

# A library that users link with as shardgrad::<public_name>.
function(shardgrad_add_library target public_name)
  add_library(${target} ${ARGN})
  add_library(shardgrad::${public_name} ALIAS ${target})
  shardgrad_configure(${target})
  shardgrad_use_internals(${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-semantic-interposition>")
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${public_name}
    POSITION_INDEPENDENT_CODE ON
    INSTALL_RPATH "$ORIGIN"
    VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(TARGETS ${target} EXPORT shardgrad-targets)
endfunction()
