#pragma once

#include <chrono>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace google::protobuf {
class Message;
}

namespace reflexd::cli {

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;

// Prints aligned columns. Every cell is made printable.
void PrintTable(const Table& table, absl::string_view indent = "");

// Protobuf's JSON mapping, with the field names of the proto files and with
// zeros and empty lists written out.
Json ToJson(const google::protobuf::Message& message);
void PrintJson(const google::protobuf::Message& message);
void PrintJson(const Json& json);

// The shortest text that reads back as the same float.
std::string FloatText(float value);

// "52.1 us", "3.20 ms", "41.0 s".
std::string TimeText(std::chrono::duration<double> time);

}  // namespace reflexd::cli
