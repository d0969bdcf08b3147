#include "tests/fuzz/targets.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace reflexd::fuzz {

Target FindTarget(absl::string_view name) {
  constexpr std::pair<absl::string_view, Target> kTargets[] = {
      {"native", NativeFile}, {"json", JsonFile},     {"tar", TarFile},
      {"onnx", OnnxFile},     {"npz", NumpyFile},     {"csv", CsvFile},
      {"token", Token},       {"requests", Requests}, {"shared", SharedMemory},
      {"openpi", Openpi},     {"frame", Frame},       {"recording", Recording},
      {"block", BlockOfSteps}};
  for (const auto& [own, target] : kTargets) {
    if (own == name) return target;
  }
  return nullptr;
}

void Require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

}  // namespace reflexd::fuzz
