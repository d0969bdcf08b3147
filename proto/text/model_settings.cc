#include "proto/text/model_settings.h"

#include <google/protobuf/text_format.h>

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "proto/text/values.h"

namespace reflexd {
namespace {

using Field = google::protobuf::FieldDescriptor;
using reflex::v1::ModelSettings;

std::vector<const Field*> Fields() {
  std::vector<const Field*> fields;
  for (int i = 0; i < ModelSettings::descriptor()->field_count(); ++i) {
    fields.push_back(ModelSettings::descriptor()->field(i));
  }
  return fields;
}

std::string Key(const Field& field) {
  return absl::StrReplaceAll(field.name(), {{"_", "-"}});
}

// A field of bytes or of seconds also takes units.
absl::Status ParseAmount(const Field& field, const std::string& text,
                         uint64_t& amount) {
  absl::Status plain = ParseUnsigned(text, amount);
  if (plain.ok()) return plain;
  if (absl::EndsWith(field.name(), "_bytes")) {
    ASSIGN_OR_RETURN(amount, ParseBytes(text, int64_t{1} << 50));
    return absl::OkStatus();
  }
  if (!absl::EndsWith(field.name(), "_seconds")) return plain;
  ASSIGN_OR_RETURN(const auto time, ParseDuration(text));
  amount = std::chrono::ceil<std::chrono::seconds>(time).count();
  return absl::OkStatus();
}

absl::Status SetParsed(const Field& field, const std::string& text,
                       google::protobuf::Message& settings) {
  const auto& reflection = *settings.GetReflection();
  uint32_t small = 0;
  uint64_t large = 0;
  double real = 0;
  switch (field.cpp_type()) {
    case Field::CPPTYPE_BOOL: {
      ASSIGN_OR_RETURN(const bool flag, ParseBool(text));
      reflection.SetBool(&settings, &field, flag);
      return absl::OkStatus();
    }
    case Field::CPPTYPE_UINT32:
      if (!absl::SimpleAtoi(text, &small)) {
        return Invalid("%s is not a whole number from 0 to 2^32 - 1",
                       Quote(text));
      }
      reflection.SetUInt32(&settings, &field, small);
      return absl::OkStatus();
    case Field::CPPTYPE_UINT64:
      RETURN_IF_ERROR(ParseAmount(field, text, large));
      reflection.SetUInt64(&settings, &field, large);
      return absl::OkStatus();
    case Field::CPPTYPE_DOUBLE:
      RETURN_IF_ERROR(ParseFinite(text, real));
      reflection.SetDouble(&settings, &field, real);
      return absl::OkStatus();
    case Field::CPPTYPE_STRING:
      RETURN_IF_ERROR(CheckUtf8(text));
      reflection.SetString(&settings, &field, text);
      return absl::OkStatus();
    default:
      return Invalid("it cannot be set from the command line");
  }
}

std::string ValueText(const ModelSettings& settings, const Field& field) {
  if (field.cpp_type() == Field::CPPTYPE_STRING) {
    return ModelSettings::GetReflection()->GetString(settings, &field);
  }
  std::string text;
  google::protobuf::TextFormat::PrintFieldValueToString(settings, &field, -1,
                                                        &text);
  return text;
}

}  // namespace

absl::Status SetField(const std::string& name, const std::string& text,
                      google::protobuf::Message& message) {
  return SetParsed(*message.GetDescriptor()->FindFieldByName(name), text,
                   message);
}

std::string SettingKeys() {
  return absl::StrJoin(
      Fields(), ", ",
      [](std::string* out, const Field* field) { *out += Key(*field); });
}

absl::Status ParseSetting(const std::string& word, ModelSettings& settings) {
  const size_t equals = word.find('=');
  const Field* field = ModelSettings::descriptor()->FindFieldByName(
      absl::StrReplaceAll(word.substr(0, equals), {{"-", "_"}}));
  if (equals == word.npos || field == nullptr) {
    return Invalid("%s is not KEY=VALUE with one of the keys %s", Quote(word),
                   SettingKeys());
  }
  return Within(Key(*field),
                SetParsed(*field, word.substr(equals + 1), settings));
}

std::string SettingsText(const ModelSettings& settings) {
  std::vector<std::string> words;
  for (const Field* field : Fields()) {
    const std::string value = ValueText(settings, *field);
    if (value != ValueText(ModelSettings::default_instance(), *field)) {
      words.push_back(Key(*field) + "=" + value);
    }
  }
  return words.empty() ? "defaults" : absl::StrJoin(words, " ");
}

}  // namespace reflexd
