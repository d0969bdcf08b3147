#include "client/cpp/reports.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "absl/strings/str_format.h"
#include "client/cpp/tensors.h"

namespace reflexd::client {
namespace {

absl::Status CheckCount(const char* what, size_t given, size_t expected) {
  if (given == expected) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "the report has %d values for %s, but needs %d", given, what, expected));
}

absl::Status CheckFinite(const char* what, absl::Span<const float> values) {
  if (std::ranges::all_of(values, [](float x) { return std::isfinite(x); }))
    return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the report's %s must be finite", what));
}

absl::Status CheckFinalObservations(
    const Outcomes& outcomes, const reflex::v1::EvaluateStepRequest& request) {
  const size_t rows = outcomes.rewards.size();
  const std::vector<Input>& given = outcomes.final_observations;
  const int ports = request.inputs_size() + request.frames_size();
  // Only the server knows how many values a frame has.
  const auto check = [&](const std::string& name, std::optional<size_t> count) {
    const auto match = ports == 1
                           ? given.begin()
                           : std::ranges::find(given, name, &Input::name);
    if (match == given.end() || std::ssize(given) != ports) {
      return absl::InvalidArgumentError(
          "the final observations must have the same inputs as the step");
    }
    if (!match->frames.files.empty()) {
      return absl::InvalidArgumentError(
          "the final observations cannot be frames; give their pixels, or "
          "leave them out");
    }
    const size_t own = match->values.size() + match->bytes.size();
    absl::Status status =
        CheckCount("the final observations", own, count.value_or(own));
    const size_t size = match->values.size() / rows;
    for (size_t row = 0; row < rows; ++row) {
      if (!EndsEpisode(outcomes, row)) continue;
      status.Update(CheckFinite("final observations",
                                match->values.subspan(row * size, size)));
    }
    return status;
  };
  absl::Status status;
  for (const reflex::v1::Tensor& input : request.inputs())
    status.Update(
        check(input.name(), input.values_size() + input.raw().size()));
  for (const reflex::v1::Frames& frames : request.frames())
    status.Update(check(frames.name(), std::nullopt));
  return status;
}

absl::Status CheckOutcomes(const Outcomes& outcomes, size_t rows,
                           size_t actions,
                           const reflex::v1::EvaluateStepRequest& request) {
  absl::Status status = CheckCount("rewards", outcomes.rewards.size(), rows);
  if (!outcomes.terminated.empty())
    status.Update(CheckCount("terminated", outcomes.terminated.size(), rows));
  if (!outcomes.truncated.empty())
    status.Update(CheckCount("truncated", outcomes.truncated.size(), rows));
  if (!outcomes.executed.empty())
    status.Update(CheckCount("executed", outcomes.executed.size(), actions));
  status.Update(CheckFinite("rewards", outcomes.rewards));
  if (!status.ok() || outcomes.final_observations.empty()) return status;
  return CheckFinalObservations(outcomes, request);
}

void WriteFinalObservations(const Outcomes& outcomes, Tensors& tensors) {
  const size_t rows = outcomes.rewards.size();
  for (const Input& input : outcomes.final_observations) {
    reflex::v1::Tensor& tensor = *tensors.Add();
    tensor.set_name(input.name);
    const auto add_ended = [&](auto values) {
      const size_t size = values.size() / rows;
      for (size_t row = 0; row < rows; ++row) {
        if (!EndsEpisode(outcomes, row)) continue;
        for (const auto value : values.subspan(row * size, size))
          tensor.add_values(value);
      }
    };
    add_ended(input.values);
    add_ended(input.bytes);
  }
}

}  // namespace

bool EndsEpisode(const Outcomes& outcomes, size_t row) {
  return (!outcomes.terminated.empty() && outcomes.terminated[row] != 0) ||
         (!outcomes.truncated.empty() && outcomes.truncated[row] != 0);
}

void Reports::OnStep(absl::Span<const RowInfo> rows,
                     reflex::v1::EvaluateStepRequest& request) {
  can_report_ = true;
  const bool* resets =
      request.resets().empty() ? nullptr : request.resets().data();
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i].version == 0) continue;  // It was refused.
    Tally& tally = tallies_[i];
    if (resets != nullptr && resets[i]) tally = {.version = rows[i].version};
    ++tally.steps;
    tally.mixed |= rows[i].version != tally.version;
  }
  auto& reports = *request.mutable_reports();
  for (int i = reports.size(); i-- > 0;) {
    uint64_t* versions = reports[i].mutable_versions()->mutable_data();
    bool is_delivered = true;
    for (size_t row = 0; row < rows.size(); ++row) {
      if (rows[row].version != 0) versions[row] = 0;
      is_delivered &= versions[row] == 0;
    }
    if (!is_delivered) continue;
    reports.SwapElements(i, reports.size() - 1);
    reports.RemoveLast();
  }
}

absl::Status Reports::Add(const Outcomes& outcomes,
                          absl::Span<const RowInfo> rows,
                          absl::Span<const float> action,
                          reflex::v1::EvaluateStepRequest& request) {
  if (!can_report_) {
    return absl::FailedPreconditionError(
        "there is no step to report on; report once after each step that "
        "succeeds");
  }
  absl::Status status =
      CheckOutcomes(outcomes, rows.size(), action.size(), request);
  const size_t size = outcomes.executed.size() / rows.size();
  for (size_t i = 0; i < rows.size() && status.ok(); ++i) {
    // A refused row had NaN for an action.
    if (rows[i].version != 0)
      status =
          CheckFinite("executed", outcomes.executed.subspan(i * size, size));
  }
  if (!status.ok()) return status;

  can_report_ = false;
  reflex::v1::Report& report = *request.add_reports();
  report.mutable_rewards()->Add(outcomes.rewards.begin(),
                                outcomes.rewards.end());
  for (const uint8_t flag : outcomes.terminated)
    report.add_terminated(flag != 0);
  for (const uint8_t flag : outcomes.truncated) report.add_truncated(flag != 0);
  for (const float value : outcomes.executed)
    report.mutable_executed()->add_values(std::isfinite(value) ? value : 0);
  bool any_ends = false;
  for (uint32_t i = 0; i < rows.size(); ++i) {
    report.add_steps(rows[i].step);
    report.add_versions(rows[i].version);
    any_ends |= EndsEpisode(outcomes, i);
    if (rows[i].version == 0) continue;
    Tally& tally = tallies_[i];
    tally.total_reward += outcomes.rewards[i];
    if (!EndsEpisode(outcomes, i)) continue;
    reflex::v1::Report::Episode& episode = *report.add_episodes();
    episode.set_row(i);
    episode.set_total_reward(tally.total_reward);
    episode.set_steps(tally.steps);
    episode.set_mixed(tally.mixed);
  }
  if (any_ends)
    WriteFinalObservations(outcomes, *report.mutable_final_observations());
  return absl::OkStatus();
}

}  // namespace reflexd::client
