#include "server/lifecycle/settings.h"

#include <google/protobuf/text_format.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

using reflex::v1::ModelSettings;

absl::Status MergeSettings(const ModelSettings& changes,
                           ModelSettings& settings) {
  RETURN_IF_ERROR(PlacementOf(changes).status());
  const double prior = changes.gather_prior_count();
  if (!(prior >= 0 && prior <= 1e18)) {
    return Invalid("gather_prior_count must be from 0 to 1e18, not %g", prior);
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

absl::Status SetSetting(absl::string_view key, absl::string_view value,
                        ModelSettings& settings) {
  const auto& type = *ModelSettings::descriptor();
  std::vector<std::string> keys;
  for (int i = 0; i < type.field_count(); ++i) {
    const auto* field = type.field(i);
    keys.push_back(absl::StrReplaceAll(field->name(), {{"_", "-"}}));
    if (key != keys.back()) continue;
    const std::string text = field->type() == field->TYPE_STRING
                                 ? '"' + absl::CEscape(value) + '"'
                                 : std::string(value);
    const google::protobuf::LogSilencer quiet;
    ModelSettings change;
    if (!google::protobuf::TextFormat::ParseFieldValueFromString(text, field,
                                                                 &change)) {
      return Invalid("%s takes a %s, not %s", key, field->type_name(),
                     Quote(value));
    }
    return MergeSettings(change, settings);
  }
  return Invalid("unknown option %s; use %s", Quote(key),
                 absl::StrJoin(keys, ", "));
}

}  // namespace reflexd
