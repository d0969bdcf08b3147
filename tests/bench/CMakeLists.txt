# `./dev bench` builds and runs these. None is a test.

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O2>")
add_custom_target(benchmarks)

function(reflexd_benchmark name)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cc)
  reflexd_expose_headers(${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
  add_dependencies(benchmarks ${name})
endfunction()

reflexd_benchmark(load reflexd::load nlohmann_json::nlohmann_json)
reflexd_benchmark(lifecycle_bench reflexd::e2e_client reflexd::e2e_harness
                  reflexd::formats reflexd::load)
reflexd_benchmark(neighbour_bench reflexd::e2e_client reflexd::e2e_harness
                  reflexd::load)
reflexd_benchmark(training_bench reflexd::e2e_client reflexd::e2e_harness
                  reflexd::formats reflexd::load)
add_dependencies(benchmarks chunk_robot)
reflexd_benchmark(simulator_bench reflexd::client reflexd::test_support
                  nlohmann_json::nlohmann_json)
add_subdirectory(gpu)

set(prefix "${PROJECT_SOURCE_DIR}/.tools/onnxruntime")
find_library(ONNXRUNTIME_LIBRARY onnxruntime PATHS "${prefix}/lib")
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h PATHS "${prefix}/include"
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(ONNXRUNTIME_LIBRARY AND ONNXRUNTIME_INCLUDE)
  add_library(onnxruntime INTERFACE IMPORTED)
  target_link_libraries(onnxruntime INTERFACE "${ONNXRUNTIME_LIBRARY}")
  target_include_directories(onnxruntime INTERFACE "${ONNXRUNTIME_INCLUDE}")
  # It needs the newer C++ library beside it, which is found only at run time.
  target_link_options(onnxruntime INTERFACE LINKER:--allow-shlib-undefined)
  foreach(name kernel_bench onnx_bench)
    reflexd_benchmark(${name} reflexd::cpu reflexd::formats
                      reflexd::test_support onnxruntime)
  endforeach()
  reflexd_benchmark(robot_bench reflexd::load nlohmann_json::nlohmann_json
                    onnxruntime)
  target_sources(kernel_bench PRIVATE fma_peak.cc)
  set_source_files_properties(fma_peak.cc PROPERTIES
    COMPILE_OPTIONS -ffp-contract=fast)
endif()
add_subdirectory(peers)
