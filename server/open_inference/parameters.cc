#include "server/open_inference/parameters.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::open_inference {
namespace {

using inference::InferParameter;

absl::Status ReadFlag(const InferParameter& value, bool& flag) {
  flag = value.bool_param();
  return value.has_bool_param() ? absl::OkStatus()
                                : Invalid("it must be a bool");
}

absl::StatusOr<uint64_t> WholeNumber(const InferParameter& value) {
  if (value.has_uint64_param()) return value.uint64_param();
  if (value.has_int64_param() && value.int64_param() >= 0) {
    return value.int64_param();
  }
  return Invalid("it must be a whole number from 0 up");
}

absl::Status ReadSequenceId(const InferParameter& value, std::string& id) {
  if (value.has_string_param()) {
    id = value.string_param();
  } else if (value.has_int64_param() || value.has_uint64_param()) {
    // Triton's C++ client sends an unsigned id as a signed one.
    const uint64_t number =
        value.has_int64_param() ? value.int64_param() : value.uint64_param();
    if (number != 0) absl::StrAppend(&id, number);
  } else {
    return Invalid("it must be a whole number or a string");
  }
  return absl::OkStatus();
}

absl::Status ReadParameter(absl::string_view name, const InferParameter& value,
                           TimePoint now, Parameters& parameters) {
  if (name == "sequence_id") return ReadSequenceId(value, parameters.sequence);
  if (name == "sequence_start") return ReadFlag(value, parameters.start);
  if (name == "sequence_end") return ReadFlag(value, parameters.end);
  if (name == "explore") return ReadFlag(value, parameters.explore);
  if (name == "noise_key") {
    ASSIGN_OR_RETURN(parameters.noise_key, WholeNumber(value));
  } else if (name == "step") {
    ASSIGN_OR_RETURN(parameters.step, WholeNumber(value));
  } else if (name == "timeout") {
    constexpr uint64_t kLongestMicroseconds = uint64_t{1} << 50;
    ASSIGN_OR_RETURN(const uint64_t timeout, WholeNumber(value));
    if (timeout != 0 && timeout < kLongestMicroseconds) {
      parameters.deadline = now + std::chrono::microseconds(timeout);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Parameters::Read(const inference::ModelInferRequest& request,
                              TimePoint now) {
  sequence.clear();
  start = end = explore = false;
  step.reset();
  noise_key.reset();
  deadline = kNever;
  absl::Status result;
  for (const auto& [name, value] : request.parameters()) {
    const absl::Status status = ReadParameter(name, value, now, *this);
    if (!status.ok()) result.Update(Within("parameter " + Quote(name), status));
  }
  if (result.ok() && sequence.empty() && (start || end)) {
    return Invalid(
        "sequence_start and sequence_end need a sequence_id that is not 0 or "
        "empty");
  }
  if (result.ok() && sequence.empty() && explore)
    return Invalid("explore needs a sequence_id that is not 0 or empty");
  return result;
}

absl::StatusOr<uint64_t> ParseVersion(const std::string& text) {
  uint64_t number = 0;
  if (text.empty() || text == "-1" || absl::SimpleAtoi(text, &number))
    return number;
  return Invalid(
      "%s is not a version; give a number, or none for the active one",
      Quote(text));
}

}  // namespace reflexd::open_inference
