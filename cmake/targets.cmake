# The language level and the warnings of every target of ours. None of it reaches users' targets.
function(shardgrad_configure target)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic;-Wno-missing-field-initializers>"
    # g++ 12 reports an impossible overlap in "literal" + std::string.
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>"
    # clang 19 reports a deprecated call inside libstdc++ 12's stable_sort.
    "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wno-deprecated-declarations>")
endfunction()

# Lets a target include the private headers, as "backends/api/backend.h".
function(shardgrad_use_internals target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(${target} SYSTEM PRIVATE
    $<TARGET_PROPERTY:shardgrad_dependencies,INTERFACE_INCLUDE_DIRECTORIES>)
endfunction()

# Undoes those of a parent's settings that would make a library slow, wrong or unusable.
function(shardgrad_override_inherited target)
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  get_target_property(options ${target} COMPILE_OPTIONS)
  set(flags " ${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_${type}} ${options}")
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND NOT flags MATCHES "[ ;:]-O")
    target_compile_options(${target} PRIVATE -O3)
  endif()
  if(flags MATCHES "-Ofast|-f(fast|finite|unsafe|associative)-math")
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>)
  endif()
  foreach(property UNITY_BUILD CXX_VISIBILITY_PRESET CUDA_VISIBILITY_PRESET)
    set_property(TARGET ${target} PROPERTY ${property})
  endforeach()
endfunction()

# A library that users link with as shardgrad::<public_name>.
function(shardgrad_add_library target public_name)
  add_library(${target} ${ARGN})
  add_library(shardgrad::${public_name} ALIAS ${target})
  shardgrad_override_inherited(${target})
  shardgrad_configure(${target})
  shardgrad_use_internals(${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-semantic-interposition>")
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" abi_version ${shardgrad_version})
  # With no export macro, static and shared builds have the same objects, and share a ccache.
  set_target_properties(${target} PROPERTIES
    DEFINE_SYMBOL ""
    EXPORT_NAME ${public_name}
    POSITION_INDEPENDENT_CODE ON
    VERSION ${shardgrad_version}
    SOVERSION ${abi_version})
endfunction()
