# Protobuf's headers take longer to compile than most files' messages. In one
# unit, two static names of each file must be renamed; these are Protobuf 3's.
function(compile_messages_together target)
  if(NOT Protobuf_VERSION MATCHES "^3\\.")
    set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
    return()
  endif()
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD_UNIQUE_ID PROTO_FILE
    UNITY_BUILD_CODE_BEFORE_INCLUDE [[
#include <google/protobuf/generated_message_reflection.h>
#define PROTO_PASTE(a, b) a##b
#define PROTO_JOIN(a, b) PROTO_PASTE(a, b)
#define schemas PROTO_JOIN(schemas_, PROTO_FILE)
#define file_default_instances PROTO_JOIN(instances_, PROTO_FILE)]]
    UNITY_BUILD_CODE_AFTER_INCLUDE "#undef schemas")
  # A step's messages stay apart, since the compiler inlines less in a large unit.
  list(FILTER ARGN INCLUDE REGEX "/(tensor|inference)\\.pb\\.cc$|\\.grpc\\.pb\\.cc$")
  set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# reflexd_protos(name MESSAGES ... [SERVICES ...]) generates the static library
# reflexd::name. The files under SERVICES also get gRPC client stubs.
function(reflexd_protos name)
  cmake_parse_arguments(ARG "" "" "MESSAGES;SERVICES" ${ARGN})
  set(out "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  file(MAKE_DIRECTORY "${out}")
  set(sources)
  foreach(proto IN LISTS ARG_MESSAGES ARG_SERVICES)
    string(REGEX REPLACE "\\.proto$" "" stem "${out}/${proto}")
    set(generated "${stem}.pb.cc" "${stem}.pb.h")
    set(flags "--cpp_out=${out}")
    if(proto IN_LIST ARG_SERVICES)
      list(APPEND generated "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h")
      list(APPEND flags "--grpc_out=${out}"
           "--plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}")
    endif()
    add_custom_command(OUTPUT ${generated}
      COMMAND protobuf::protoc ${flags} -I "${CMAKE_CURRENT_SOURCE_DIR}" "${proto}"
      DEPENDS "${proto}" VERBATIM)
    list(APPEND sources ${generated})
  endforeach()
  add_library(reflexd_${name} STATIC ${sources})
  compile_messages_together(reflexd_${name} ${sources})
  add_library(reflexd::${name} ALIAS reflexd_${name})
  target_include_directories(reflexd_${name} SYSTEM PUBLIC "$<BUILD_INTERFACE:${out}>")
  target_link_libraries(reflexd_${name} PUBLIC protobuf::libprotobuf
    $<BUILD_INTERFACE:PkgConfig::grpc> $<INSTALL_INTERFACE:reflexd_grpc>)
endfunction()

set(operator_services reflex/v1/models.proto reflex/v1/training.proto)
if(REFLEXD_OPERATOR_STUBS)
  set(operator_protos SERVICES ${operator_services})
else()
  set(operator_protos MESSAGES ${operator_services})
endif()
reflexd_protos(proto
  MESSAGES reflex/v1/analysis.proto reflex/v1/metrics.proto
           reflex/v1/normalization.proto reflex/v1/replay.proto
           reflex/v1/rollouts.proto reflex/v1/sessions.proto
           reflex/v1/tensor.proto
  SERVICES reflex/v1/inference.proto
  ${operator_protos})

add_subdirectory(shared_memory)

if(REFLEXD_CLIENT_ONLY)
  return()
endif()

# Kept out of reflexd::proto: a client program may link its own copies.
reflexd_protos(standard_proto
  MESSAGES google/rpc/status.proto grpc/health/v1/health.proto
           grpc/reflection/v1/reflection.proto
           grpc/reflection/v1alpha/reflection.proto)

reflexd_protos(open_inference_proto MESSAGES inference/open_inference.proto)

reflexd_protos(stored_proto
  MESSAGES reflex/stored/experience.proto reflex/stored/records.proto)
target_link_libraries(reflexd_stored_proto PUBLIC reflexd::proto)
