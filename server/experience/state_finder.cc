#include "server/experience/state_finder.h"

#include <array>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "core/base/give_way.h"
#include "core/base/status.h"
#include "server/lifecycle/revisions.h"

namespace reflexd {
namespace {

// Runs `last` too, since only its action shows whether its state is right.
absl::StatusOr<std::vector<float>> RunUpTo(const LoggedStep& last,
                                           Version& version,
                                           const Normalizers& normalizers) {
  const Plan& plan = version.plan();
  ASSIGN_OR_RETURN(const LanePool::Lease lane,
                   version.AcquireEvaluationLane(last.run->head.explored));
  Slab& slab = version.executable().slab();
  std::array<Slot, 2> slots{};
  RETURN_IF_ERROR(slab.Allocate(absl::MakeSpan(slots)));
  const absl::Cleanup release = [&] { slab.Free(slots); };

  std::vector<float> outputs(plan.output_size());
  std::vector<float*> output_ports;
  float* next = outputs.data();
  for (const PlannedPort& port : plan.outputs)
    output_ports.push_back(std::exchange(next, next + port.size));
  std::vector<InputValues> input_ports(plan.inputs.size());

  LoggedStep step = StateFinder::LastWithKnownState(last);
  if (!step.entry().started)
    RETURN_IF_ERROR(slab.Write(slots[0], step.run->head.state));
  for (; step.index <= last.index; ++step.index) {
    const float* values = step.entry().values;
    for (size_t port = 0; port < plan.inputs.size(); ++port) {
      const size_t size = plan.inputs[port].size;
      input_ports[port] = {std::exchange(values, values + size), size};
    }
    const Slot from = step.entry().started ? kInitialSlot : slots[0];
    uint8_t finite = 0;
    RETURN_IF_ERROR(lane->Run({.rows = 1,
                               .inputs = input_ports.data(),
                               .outputs = output_ports.data(),
                               .from = &from,
                               .to = &slots[1],
                               .normalizers = &normalizers,
                               .finite = &finite,
                               .step_keys = &step.entry().step_key}));
    if (step.entry().clamped == 0 &&
        std::memcmp(values, outputs.data(), outputs.size() * sizeof(float)) !=
            0)
      return absl::AbortedError("the step gives other bits here");
    std::swap(slots[0], slots[1]);
    GiveWay();
  }
  std::vector<float> state(plan.state_size());
  RETURN_IF_ERROR(slab.Read(slots[1], absl::MakeSpan(state)));
  return state;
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
