#include "server/replay/version_replay.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/plan/sequence.h"
#include "server/lifecycle/revisions.h"

namespace reflexd {
namespace {

// A revision holds a copy of the graph, without its weights.
constexpr size_t kMostRevisionsKept = 64;

}  // namespace

VersionReplay::VersionReplay(std::string model, VersionPtr version,
                             Store& store, const UploadedRecording& recording)
    : model_(std::move(model)),
      version_(std::move(version)),
      store_(store),
      recording_(recording),
      in_force_(version_->revision()),
      revision_(in_force_),
      runner_(*version_) {}

absl::StatusOr<std::unique_ptr<VersionReplay>> VersionReplay::Fit(
    const ModelSnapshot& model, VersionPtr version, Store& store,
    const UploadedRecording& recording,
    const api::ReplayRecordingRequest& request) {
  Version& loaded = *version;
  std::unique_ptr<VersionReplay> replay(
      new VersionReplay(model.name, std::move(version), store, recording));
  if (!request.unguarded()) {
    ASSIGN_OR_RETURN(replay->guards_, model.GuardsOf(loaded));
  }
  const std::string what = absl::StrFormat("version %d", loaded.number());
  RETURN_IF_ERROR(Within(what, replay->FitInputs()));
  RETURN_IF_ERROR(Within(what, replay->FitOutputs(request.output())));
  return replay;
}

absl::Status VersionReplay::FitInputs() {
  const Graph& graph = version_->graph();
  for (const Port& port : graph.inputs()) {
    ASSIGN_OR_RETURN(const UploadedArray* array,
                     recording_.FindPort(port.name, graph.shape(port.value)));
    if (array == nullptr) {
      return Invalid(
          "the recording has no array for its input %s; replay on a version "
          "with the recording's ports",
          Quote(port.name));
    }
    input_arrays_.push_back(array);
    inputs_.ports.emplace_back(
        input_values_.emplace_back(graph.size(port.value)));
  }
  inputs_.integers.set();
  return absl::OkStatus();
}

absl::Status VersionReplay::FitOutputs(const std::string& compared) {
  const Graph& graph = version_->graph();
  bool compares = false;
  for (const Port& port : graph.outputs()) {
    const auto array = recording_.FindPort(port.name, graph.shape(port.value));
    if (guards_ != nullptr && guards_->action_port() == outputs_.size())
      recorded_action_ = array.value_or(nullptr);
    Output& output = outputs_.emplace_back();
    output.values = runner_.output(outputs_.size() - 1);
    if (!compared.empty() && port.name != compared) continue;
    ASSIGN_OR_RETURN(output.recorded, array);
    compares |= output.recorded != nullptr;
  }
  if (compares) return absl::OkStatus();
  return Invalid("its outputs are %s; %s", PortsText(graph, graph.outputs()),
                 compared.empty() ? "the recording has none of them"
                                  : "name one that the recording has, not " +
                                        Quote(compared));
}

absl::StatusOr<bool> VersionReplay::UseRevision(
    std::optional<uint64_t> number) {
  revision_ = in_force_;
  if (!number) return in_force_->number == 0;
  if (*number == in_force_->number) return true;
  if (!revisions_.contains(*number)) {
    auto graph = ReadRevision(store_, model_, *version_, *number);
    if (!graph.ok() && !absl::IsNotFound(graph.status())) return graph.status();
    if (revisions_.size() == kMostRevisionsKept) revisions_.clear();
    revisions_[*number] = graph.ok() ? std::make_shared<const Revision>(
                                           *number, *std::move(graph))
                                     : nullptr;
  }
  const RevisionPtr& found = revisions_[*number];
  if (found != nullptr) revision_ = found;
  return found != nullptr;
}

absl::Status VersionReplay::LoadState(const UploadedStep& step) {
  std::vector<float> state(version_->plan().state_size());
  RETURN_IF_ERROR(recording_.ReadState(step, absl::MakeSpan(state)));
  return runner_.LoadState(state);
}

absl::Status VersionReplay::ReadInputs(const UploadedStep& step) {
  for (size_t port = 0; port < input_values_.size(); ++port) {
    std::vector<float>& values = input_values_[port];
    input_arrays_[port]->Read(step.row * std::ssize(values),
                              absl::MakeSpan(values));
    if (const auto index = FindNonFinite(values)) {
      return Invalid("%s of input %s is %g; no robot's step had that",
                     ElementText(version_->interface().inputs[port], *index),
                     Quote(version_->graph().inputs()[port].name),
                     values[*index]);
    }
  }
  return inputs_.CheckValues(*version_, 0, 1);
}

absl::StatusOr<GuardVerdict> VersionReplay::Run(const UploadedStep& step) {
  RETURN_IF_ERROR(ReadInputs(step));
  clamped_inputs_.Clear();
  GuardVerdict verdict;
  if (guards_ != nullptr && guards_->bounds_inputs()) {
    verdict = guards_->CheckInputs(*revision_, inputs_.ports, 0);
    if (!verdict.refusal.ok()) return verdict;
    if (verdict.broken != 0) {
      guards_->ClampInputs(
          *revision_, clamped_inputs_.Edit(version_->plan(), inputs_.ports), 0);
    }
  }
  const uint64_t key = step.step_key.value_or(
      SequenceStepKey(0, step.session, static_cast<int64_t>(step.step)));
  ASSIGN_OR_RETURN(const bool finite,
                   runner_.Run(clamped_inputs_.Or(inputs_.ports),
                               revision_->normalizers, key, step.explored));
  if (!finite)
    verdict.refusal = absl::OutOfRangeError("the result is not finite");
  return verdict;
}

std::vector<float> VersionReplay::Pose() const {
  std::vector<float> pose;
  guards_->ReadPose(inputs_.ports, 0, pose);
  return pose;
}

std::vector<float> VersionReplay::RecordedAction(
    const UploadedStep& step) const {
  if (recorded_action_ == nullptr) return {};
  std::vector<float> action(guards_->action_size());
  recorded_action_->Read(step.row * std::ssize(action), absl::MakeSpan(action));
  return action;
}

}  // namespace reflexd
