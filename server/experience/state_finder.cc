#include "server/experience/state_finder.h"

#include <cstring>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "server/lifecycle/revisions.h"
#include "server/models/episode_runner.h"

namespace reflexd {
namespace {

// Runs `last` too, since only its action shows whether its state is right.
absl::StatusOr<std::vector<float>> RunUpTo(const LoggedStep& last,
                                           Version& version,
                                           const Normalizers& normalizers) {
  const Plan& plan = version.plan();
  EpisodeRunner runner(version);
  std::vector<InputValues> inputs(plan.inputs.size());
  LoggedStep step = StateFinder::LastWithKnownState(last);
  if (!step.entry().started)
    RETURN_IF_ERROR(runner.LoadState(step.run->head.state));
  for (;; ++step.index) {
    const float* values = step.entry().values;
    for (size_t port = 0; port < plan.inputs.size(); ++port) {
      const size_t size = plan.inputs[port].size;
      inputs[port] = {std::exchange(values, values + size), size};
    }
    RETURN_IF_ERROR(runner
                        .Run(inputs, normalizers, step.entry().step_key,
                             step.run->head.explored)
                        .status());
    const absl::Span<const float> outputs = runner.all_outputs();
    if (step.entry().clamped == 0 &&
        std::memcmp(values, outputs.data(), outputs.size() * sizeof(float)) !=
            0)
      return absl::AbortedError("the step gives other bits here");
    if (step.index == last.index) return runner.ReadState();
    runner.KeepState();
    GiveWay();
  }
}

}  // namespace

LoggedStep StateFinder::LastWithKnownState(LoggedStep step) {
  while (step.index > 0 && !step.entry().started) --step.index;
  return step;
}

std::optional<std::vector<float>> StateFinder::StateBefore(
    const LoggedStep& step) {
  const auto kept = model_.versions.find(step.run->head.version);
  if (kept == model_.versions.end()) return std::nullopt;
  Version& version = *kept->second->loaded;
  const RecordedPorts& ports = *step.run->ports;
  const Plan& plan = version.plan();
  // After a store was restored, a number may stand for other weights.
  if (plan.state_size() != ports.state_size ||
      plan.input_size() != RecordedPorts::SizeOf(ports.inputs) ||
      plan.output_size() != RecordedPorts::SizeOf(ports.outputs))
    return std::nullopt;
  const Normalizers* normalizers =
      NormalizersOf(*kept->second, step.run->head.revision);
  if (normalizers == nullptr) return std::nullopt;
  absl::StatusOr<std::vector<float>> state =
      RunUpTo(step, version, *normalizers);
  return state.ok() ? std::optional(*std::move(state)) : std::nullopt;
}

const Normalizers* StateFinder::NormalizersOf(const KeptVersion& kept,
                                              uint64_t revision) {
  if (kept.revision->number == revision) return &kept.revision->normalizers;
  const auto [entry, is_new] =
      known_.try_emplace({kept.loaded->number(), revision});
  std::optional<Normalizers>& normalizers = entry->second;
  if (is_new) {
    const auto graph =
        ReadRevision(store_, model_.name, *kept.loaded, revision);
    if (graph.ok()) normalizers = Normalizers::Of(*graph);
  }
  return normalizers ? &*normalizers : nullptr;
}

}  // namespace reflexd
