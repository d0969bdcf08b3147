#pragma once

#include <chrono>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace google::protobuf {
class Message;
}

namespace reflexd::cli {

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;

// Aligned columns. Every cell is made printable.
std::vector<std::string> TableLines(const Table& table);
void PrintTable(const Table& table, absl::string_view indent = "");

// Protobuf's JSON mapping, with the field names of the proto files and with
// zeros and empty lists written out.
Json ToJson(const google::protobuf::Message& message);
// Like ToJson, but counts are numbers rather than strings, and a field that is
// unset is null.
Json ToPlainJson(const google::protobuf::Message& message);
void PrintJson(const google::protobuf::Message& message);
void PrintJson(const Json& json);
void PrintJsonFields(const google::protobuf::Message& message,
                     const std::vector<std::string>& fields);

// Prints `reply` if `json` is set, and otherwise the line `text`.
void PrintReply(bool json, const google::protobuf::Message& reply,
                absl::string_view text);

// On standard error, after all that has been printed on standard output.
void PrintNotice(absl::string_view notice);
void PrintNotices(const auto& notices) {
  for (const std::string& notice : notices) PrintNotice(notice);
}

// What a command says of a file that it wrote.
struct Written {
  std::string path;
  std::string format;
  size_t bytes = 0;
  std::vector<std::pair<std::string, uint64_t>> numbers;
};
void PrintWritten(bool json, const Written& file);

// The shortest text that reads back as the same float.
std::string FloatText(float value);

// "52.1 us", "3.20 ms", "41.0 s".
std::string TimeText(std::chrono::duration<double> time);

}  // namespace reflexd::cli
