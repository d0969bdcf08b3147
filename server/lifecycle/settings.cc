#include "server/lifecycle/settings.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

bool ParseSwitch(absl::string_view text, bool* on) {
  *on = text == "on";
  return *on || text == "off" || absl::SimpleAtob(text, on);
}

// Protobuf's text parser would also log what it refuses.
bool ParseField(const google::protobuf::FieldDescriptor& field,
                absl::string_view text, google::protobuf::Message& settings) {
  using Field = google::protobuf::FieldDescriptor;
  using Reflection = google::protobuf::Reflection;
  const Reflection& reflection = *settings.GetReflection();
  const auto assign = [&]<typename T>(bool (*parse)(absl::string_view, T*),
                                      auto set) {
    T value{};
    if (!parse(text, &value)) return false;
    (reflection.*set)(&settings, &field, value);
    return true;
  };
  switch (field.cpp_type()) {
    case Field::CPPTYPE_BOOL:
      return assign(ParseSwitch, &Reflection::SetBool);
    case Field::CPPTYPE_UINT32:
      return assign(absl::SimpleAtoi<uint32_t>, &Reflection::SetUInt32);
    case Field::CPPTYPE_UINT64:
      return assign(absl::SimpleAtoi<uint64_t>, &Reflection::SetUInt64);
    case Field::CPPTYPE_DOUBLE:
      return assign(absl::SimpleAtod, &Reflection::SetDouble);
    case Field::CPPTYPE_STRING:
      reflection.SetString(&settings, &field, std::string(text));
      return true;
    default:
      return false;
  }
}

}  // namespace

using reflex::v1::ModelSettings;

absl::Status MergeSettings(const ModelSettings& changes,
                           ModelSettings& settings) {
  RETURN_IF_ERROR(PlacementOf(changes).status());
  RETURN_IF_ERROR(GuardSettingsOf(changes).status());
  const double prior = changes.gather_prior_count();
  if (!(prior >= 0 && prior <= 1e18)) {
    return Invalid("gather_prior_count must be from 0 to 1e18, not %g", prior);
  }
  constexpr uint64_t kSmallestLog = 1 << 20;
  if (changes.record_max_bytes() != 0 &&
      changes.record_max_bytes() < kSmallestLog) {
    return Invalid("record_max_bytes must be at least %d, or 0 for 1 GiB",
                   kSmallestLog);
  }
  if (!changes.GetReflection()->GetUnknownFields(changes).empty()) {
    return Invalid("this server does not know one of the settings; upgrade it");
  }
  settings.MergeFrom(changes);
  return absl::OkStatus();
}

absl::StatusOr<PlacementOptions> PlacementOf(const ModelSettings& settings) {
  constexpr uint32_t kLargestBatch = 65'536;
  PlacementOptions options;
  if (!settings.device().empty()) {
    ASSIGN_OR_RETURN(options.device, ParseDeviceChoice(settings.device()));
  }
  if (!settings.precision().empty()) {
    ASSIGN_OR_RETURN(options.precision, ParsePrecision(settings.precision()));
  }
  if (settings.expected_batch() > kLargestBatch) {
    return Invalid("expected_batch must be at most %d", kLargestBatch);
  }
  options.expected_batch = std::max(settings.expected_batch(), 1U);
  return options;
}

absl::StatusOr<GuardSettings> GuardSettingsOf(const ModelSettings& settings) {
  return GuardSettings::Parse(
      {settings.action_min(), settings.action_max(),
       settings.max_action_change(), settings.max_input_deviation()},
      settings.on_violation(), settings.action_output());
}

absl::Status SetSetting(absl::string_view key, absl::string_view value,
                        ModelSettings& settings) {
  const auto& type = *ModelSettings::descriptor();
  std::vector<std::string> keys;
  for (int i = 0; i < type.field_count(); ++i) {
    const auto* field = type.field(i);
    keys.push_back(absl::StrReplaceAll(field->name(), {{"_", "-"}}));
    if (key != keys.back()) continue;
    ModelSettings change;
    if (!ParseField(*field, value, change)) {
      return Invalid("%s takes a %s, not %s", key, field->type_name(),
                     Quote(value));
    }
    return MergeSettings(change, settings);
  }
  return Invalid("unknown option %s; use %s", Quote(key),
                 absl::StrJoin(keys, ", "));
}

}  // namespace reflexd
