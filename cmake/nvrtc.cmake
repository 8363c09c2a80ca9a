# The headers that fused kernels include, as text for backends/cuda/nvrtc.cpp to hand to NVRTC. So a
# program needs no file of ours or of the toolkit's at run time.
set(nvrtc_headers "")
function(shardgrad_embed file)
  set(path ${PROJECT_SOURCE_DIR}/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  foreach(name ${ARGN})
    string(APPEND nvrtc_headers "{\"${name}\", R\"header(${text})header\"},\n")
  endforeach()
  set(nvrtc_headers "${nvrtc_headers}" PARENT_SCOPE)
endfunction()

foreach(file api/formula.h api/formulas.inc api/lane.h api/row_scale.h cuda/formulas.h
             cuda/held_rows.h cuda/numbers.h cuda/packs.h cuda/team.h cuda/tiles.h)
  shardgrad_embed(backends/${file} backends/${file})
endforeach()
shardgrad_embed(backends/cuda/nvrtc_std.inc array cmath cstddef cstdint limits type_traits)
shardgrad_embed(backends/cuda/nvrtc_halves.inc cuda_bf16.h cuda_fp16.h)

set(shardgrad_nvrtc_folder ${CMAKE_CURRENT_BINARY_DIR}/nvrtc)
file(WRITE ${shardgrad_nvrtc_folder}/draft "${nvrtc_headers}")
file(COPY_FILE ${shardgrad_nvrtc_folder}/draft ${shardgrad_nvrtc_folder}/nvrtc_headers.inc
     ONLY_IF_DIFFERENT)
set_source_files_properties(backends/cuda/nvrtc.cpp PROPERTIES
                            INCLUDE_DIRECTORIES ${shardgrad_nvrtc_folder})
target_link_libraries(shardgrad_cuda PRIVATE ${CMAKE_DL_LIBS})
