#pragma once

// ModelSettings as KEY=VALUE words. The keys are its fields, with dashes.

#include <string>

#include "absl/status/status.h"
#include "reflex/v1/models.pb.h"

namespace reflexd {

// "require-steps, keep-versions, ...".
std::string SettingKeys();

absl::Status ParseSetting(const std::string& word,
                          reflex::v1::ModelSettings& settings);

// Those that differ from their default, or "defaults".
std::string SettingsText(const reflex::v1::ModelSettings& settings);

// Parses `text` into a number, flag or text that `message` has by that name.
absl::Status SetField(const std::string& name, const std::string& text,
                      google::protobuf::Message& message);

}  // namespace reflexd
