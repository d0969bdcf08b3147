# Lets `target` and its dependents include this folder's headers by their path
# from the repository root. The root itself is on no include path, so including
# a folder that a target does not depend on fails to compile.
function(reflexd_expose_headers target)
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  set(root "${PROJECT_BINARY_DIR}/include/${target}")
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY "${root}/${parent}")
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}" "${root}/${folder}" SYMBOLIC)
  get_target_property(type ${target} TYPE)
  set(scope PUBLIC)
  if(type STREQUAL INTERFACE_LIBRARY)
    set(scope INTERFACE)
  endif()
  target_include_directories(${target} ${scope} "$<BUILD_INTERFACE:${root}>")
endfunction()

# reflexd_folder(name SOURCES ... [PUBLIC deps...] [PRIVATE deps...]) makes the
# current folder the static library reflexd::name.
function(reflexd_folder name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(reflexd_${name} STATIC ${ARG_SOURCES})
  add_library(reflexd::${name} ALIAS reflexd_${name})
  reflexd_expose_headers(reflexd_${name})
  target_link_libraries(reflexd_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
