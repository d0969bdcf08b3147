#pragma once

// JSON text to a tree and back, within limits that suit files from anyone.

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace reflexd {

inline constexpr int kMaxJsonDepth = 32;
inline constexpr int64_t kMaxJsonNumbers = int64_t{1} << 26;  // In Numbers.
inline constexpr int64_t kMaxJsonValues = int64_t{1} << 21;   // All others.

struct JsonMember;

// Unlike a general JSON tree it keeps an array of numbers packed, since that is
// what most of a model is.
struct Json {
  using Numbers = std::vector<double>;  // Also what `[]` is read as.
  using List = std::vector<Json>;
  using Object = std::vector<JsonMember>;  // In the order written.

  std::variant<std::monostate, bool, double, std::string, Numbers, List, Object>
      value;

  template <typename T>
  const T* As() const {
    return std::get_if<T>(&value);
  }

  // Null if this is no object or lacks the key.
  const Json* Find(absl::string_view key) const;
  // Appends a member, making this an object first if it is null.
  void Add(std::string key, Json member);

  // Refuses anything but an object whose keys are among `known`.
  absl::Status CheckKeys(std::initializer_list<absl::string_view> known) const;

  // Typed members. Errors name the key. Whole numbers are from 0 to 2^53.
  absl::StatusOr<std::string> Text(absl::string_view key) const;
  absl::StatusOr<int64_t> Whole(absl::string_view key) const;
  absl::StatusOr<std::vector<int64_t>> Wholes(absl::string_view key) const;
  // These two are empty when the key is absent.
  absl::StatusOr<const List*> Items(absl::string_view key) const;
  absl::StatusOr<const Object*> Members(absl::string_view key) const;

  static Json OfWholes(const std::vector<int64_t>& numbers);
};

struct JsonMember {
  std::string key;
  Json value;
};

// Takes a UTF-8 byte order mark and comments. Refuses a repeated key.
absl::StatusOr<Json> ParseJsonText(absl::string_view text);

enum class JsonStyle { kCompact, kReadable };

// Numbers must be finite and strings UTF-8. Each number reads back exactly.
std::string PrintJson(const Json& json, JsonStyle style);

}  // namespace reflexd
