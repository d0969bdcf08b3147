#include "absl/strings/match.h"
#include "client/arrays/arrays.h"
#include "core/cpu/cpu_backend.h"
#include "core/formats/detect.h"
#include "core/formats/digest.h"
#include "core/formats/interface.h"
#include "core/formats/native.h"
#include "core/formats/trainers_noise.h"
#include "core/plan/sequence.h"
#include "tests/fuzz/targets.h"

namespace reflexd::fuzz {
namespace {

// Larger models would only slow the search.
constexpr int64_t kSmall = 1 << 18;

void RunTwoSteps(const Graph& graph) {
  static const auto kCpu = *NewCpuBackend();
  const auto plan = MakePlan(graph);
  if (!plan.ok() || (*plan)->work_per_row > 8 * kSmall ||
      (*plan)->arena_size + (*plan)->input_size() > kSmall / 16) {
    return;
  }
  const auto executable = kCpu->Compile(*plan, {});
  Require(executable.ok(), "a plan compiles");
  std::vector<Tensor> inputs;
  for (const Port& port : graph.inputs()) {
    Shape shape = graph.shape(port.value);
    shape.insert(shape.begin(), {2, 3});
    inputs.push_back(Tensor::Filled(std::move(shape), 0));
  }
  RunSequences(**executable, inputs).IgnoreError();
}

bool Import(Format format, absl::string_view bytes) {
  // HDF5 is not our parser, and the server runs it in a child process.
  if (DetectFormat(bytes).value_or(Format::kRltoolsHdf5) != format)
    return false;
  const absl::StatusOr<Checkpoint> checkpoint = ParseCheckpoint(bytes);
  if (!checkpoint.ok()) return false;
  const Graph& graph = checkpoint->graph;
  if (graph.ParameterCount() + graph.StateSize() > kSmall) return true;
  const auto stored = ReadNative(WriteNative(graph, checkpoint->example));
  Require(stored.ok(), "what is stored opens again");
  Require(WeightsDigest(stored->graph) == WeightsDigest(graph),
          "storing keeps the digest");
  RunTwoSteps(graph);
  // The server parses these parts of the metadata only later.
  Interface::Of(graph).IgnoreError();
  AttachedCritic(graph).IgnoreError();
  if (const auto noisy = WithTrainersNoise(graph); noisy.ok()) {
    Require(noisy->StateSize() == graph.StateSize(), "noise adds no state");
  }
  return true;
}

bool ReadArrays(absl::string_view bytes) {
  const absl::StatusOr<arrays::File> file = arrays::Parse(std::string(bytes));
  if (!file.ok()) return false;
  for (const auto& [name, array] : file->arrays) {
    if (!array.ok()) continue;
    double count = 1;
    for (const int64_t size : array->shape) count *= static_cast<double>(size);
    Require(count == static_cast<double>(array->size()),
            "a shape fits its values");
    std::vector<double> values(std::min(array->size(), kSmall));
    array->Read(array->size() - std::ssize(values), absl::MakeSpan(values));
  }
  return true;
}

bool IsNumpy(absl::string_view bytes) {
  return absl::StartsWith(bytes, "PK") || absl::StartsWith(bytes, "\x93NUMPY");
}

}  // namespace

bool NativeFile(absl::string_view bytes) {
  return Import(Format::kNative, bytes);
}
bool JsonFile(absl::string_view bytes) { return Import(Format::kJson, bytes); }
bool TarFile(absl::string_view bytes) {
  return Import(Format::kRltoolsTar, bytes);
}
bool OnnxFile(absl::string_view bytes) { return Import(Format::kOnnx, bytes); }
bool NumpyFile(absl::string_view bytes) {
  return IsNumpy(bytes) && ReadArrays(bytes);
}
bool CsvFile(absl::string_view bytes) {
  return !IsNumpy(bytes) && ReadArrays(bytes);
}

}  // namespace reflexd::fuzz
