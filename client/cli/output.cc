#include "client/cli/output.h"

#include <google/protobuf/message.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

// A longer cell pushes only its own row out of line.
constexpr size_t kMaxColumnWidth = 48;

size_t CharacterCount(absl::string_view utf8) {
  return std::ranges::count_if(utf8, [](char c) { return (c & 0xc0) != 0x80; });
}

// Protobuf 26 renamed the option.
void PrintZeros(auto& options) {
  if constexpr (requires { options.always_print_fields_with_no_presence; }) {
    options.always_print_fields_with_no_presence = true;
  } else {
    options.always_print_primitive_fields = true;
  }
}

std::string JsonText(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  PrintZeros(options);
  options.preserve_proto_field_names = true;
  std::string text;
  // It fails only for Any and for times out of range, and then says "null".
  const bool ok =
      google::protobuf::util::MessageToJsonString(message, &text, options).ok();
  return ok ? text : "null\n";
}

}  // namespace

std::vector<std::string> TableLines(const Table& table) {
  std::vector<size_t> widths;
  for (const auto& row : table) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      const size_t width = CharacterCount(Printable(row[i]));
      widths[i] = std::max(widths[i], std::min(width, kMaxColumnWidth));
    }
  }
  std::vector<std::string> lines;
  for (const auto& row : table) {
    std::string& line = lines.emplace_back();
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = Printable(row[i]);
      line += cell;
      line.append(widths[i] - std::min(widths[i], CharacterCount(cell)) + 2,
                  ' ');
    }
    absl::StripTrailingAsciiWhitespace(&line);
  }
  return lines;
}

void PrintTable(const Table& table, absl::string_view indent) {
  for (const std::string& line : TableLines(table))
    absl::PrintF("%s%s\n", line.empty() ? "" : indent, line);
}

Json ToJson(const google::protobuf::Message& message) {
  return Json::parse(JsonText(message));
}

Json ToPlainJson(const google::protobuf::Message& message) {
  using google::protobuf::FieldDescriptor;
  const Json mapped = ToJson(message);
  const google::protobuf::Reflection& values = *message.GetReflection();
  Json plain = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    const std::string name(field->name());
    Json& value = plain[name];
    const bool nested = field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
    if (!mapped.contains(name)) continue;
    if (nested && field->is_repeated()) {
      value = Json::array();
      for (int k = 0; k < values.FieldSize(message, field); ++k)
        value.push_back(
            ToPlainJson(values.GetRepeatedMessage(message, field, k)));
    } else if (nested) {
      value = ToPlainJson(values.GetMessage(message, field));
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_UINT64 &&
               !field->is_repeated()) {
      value = values.GetUInt64(message, field);
    } else {
      value = mapped[name];
    }
  }
  return plain;
}

void PrintJson(const google::protobuf::Message& message) {
  absl::PrintF("%s", JsonText(message));
}

void PrintJson(const Json& json) {
  absl::PrintF("%s\n", json.dump(1, ' ', /*ensure_ascii=*/true,
                                 Json::error_handler_t::replace));
}

void PrintJsonFields(const google::protobuf::Message& message,
                     const std::vector<std::string>& fields) {
  Json all = ToJson(message);
  Json chosen;
  for (const std::string& field : fields) chosen[field] = std::move(all[field]);
  PrintJson(chosen);
}

void PrintReply(bool json, const google::protobuf::Message& reply,
                absl::string_view text) {
  if (json) {
    PrintJson(reply);
  } else {
    absl::PrintF("%s\n", Printable(text));
  }
}

void PrintNotice(absl::string_view notice) {
  std::fflush(stdout);
  absl::FPrintF(stderr, "reflexctl: notice: %s\n", Printable(notice));
}

void PrintWritten(bool json, const Written& file) {
  Json facts = {
      {"file", file.path}, {"format", file.format}, {"bytes", file.bytes}};
  std::string text = FormatBytes(static_cast<int64_t>(file.bytes));
  for (const auto& [name, number] : file.numbers) {
    facts[name] = number;
    absl::StrAppendFormat(&text, ", %s: %d", name, number);
  }
  if (json) {
    PrintJson(facts);
  } else {
    absl::PrintF("wrote %s (%s, %s)\n", Quote(file.path), file.format, text);
  }
}

std::string FloatText(float value) {
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

std::string TimeText(std::chrono::duration<double> time) {
  const double seconds = time.count();
  if (seconds < 1e-3) return absl::StrFormat("%.1f us", seconds * 1e6);
  if (seconds < 1) return absl::StrFormat("%.2f ms", seconds * 1e3);
  return absl::StrFormat("%.1f s", seconds);
}

}  // namespace reflexd::cli
