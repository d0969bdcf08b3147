#include "core/formats/json_value.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

bool IsNatural(double x) { return x >= 0 && x <= 0x1p53 && x == std::trunc(x); }

absl::Status BadMember(const Json* member, absl::string_view key,
                       const char* kind) {
  return member == nullptr ? Invalid("%s is missing; give %s", Quote(key), kind)
                           : Invalid("%s must be %s", Quote(key), kind);
}

absl::Status SyntaxError(absl::string_view text, size_t offset,
                         absl::string_view cause) {
  const absl::string_view before = text.substr(0, offset);
  const size_t line_start = before.rfind('\n') + 1;  // 0 on the first line.
  return Invalid("bad JSON at line %d, column %d: %s",
                 std::ranges::count(before, '\n') + 1,
                 before.size() - line_start + 1, cause);
}

// Receives the parser's events.
class TreeBuilder final : public nlohmann::json::json_sax_t {
 public:
  explicit TreeBuilder(absl::string_view text) : text_(text) {}

  absl::StatusOr<Json> Finish() && {
    if (!status_.ok()) return status_;
    return std::move(root_);
  }

  bool null() override { return Put({}); }
  bool boolean(bool value) override { return Put({value}); }
  // Only a number with a minus sign arrives here, so a zero is -0.
  bool number_integer(int64_t value) override {
    return PutNumber(value == 0 ? -0.0 : static_cast<double>(value));
  }
  bool number_unsigned(uint64_t value) override {
    return PutNumber(static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*text*/) override {
    return PutNumber(value);
  }
  bool string(std::string& value) override { return Put({std::move(value)}); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(size_t /*size*/) override { return Open({Json::Numbers()}); }
  bool end_array() override { return Close(); }
  bool start_object(size_t /*size*/) override { return Open({Json::Object()}); }
  bool key(std::string& key) override {
    open_.back().Add(std::move(key), {});
    return true;
  }

  bool end_object() override {
    std::vector<absl::string_view> keys;
    for (const JsonMember& member : *open_.back().As<Json::Object>()) {
      keys.emplace_back(member.key);
    }
    std::ranges::sort(keys);
    const auto twice = std::ranges::adjacent_find(keys);
    if (twice == keys.end()) return Close();
    return Fail(Invalid("the key %s appears twice in one object; remove one",
                        Quote(*twice)));
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const size_t offset = std::min(position - 1, text_.size());
    absl::string_view cause = error.what();
    const size_t dash = cause.find(" - ");
    cause.remove_prefix(dash != cause.npos ? dash + 3 : cause.find("] ") + 2);
    cause = cause.substr(0, std::min<size_t>(cause.find("; last read"), 200));
    const absl::string_view rest = text_.substr(offset);
    const char* hint = "";
    if (rest.empty()) {
      hint = "; the file may be truncated";
    } else if (absl::StartsWith(rest, "Infinity")) {
      hint = R"(; write an infinity as "inf" or "-inf", in quotes)";
    } else if (absl::StartsWith(rest, "NaN")) {
      hint = "; a model cannot hold a non-finite value such as NaN";
    } else if (absl::StrContains(cause, "UTF-8")) {
      hint = "; save the file as UTF-8";
    }
    return Fail(SyntaxError(text_, offset, Printable(cause) + hint));
  }

 private:
  bool Fail(absl::Status status) {
    status_ = std::move(status);
    return false;
  }

  bool TooMany(int64_t limit, const char* what) {
    return Fail(
        Invalid("the JSON has more than the limit of %d %s; keep a model of "
                "this size as a native file",
                limit, what));
  }

  bool Open(Json container) {
    if (open_.size() == kMaxJsonDepth) {
      return Fail(Invalid("the JSON is nested deeper than the limit of %d",
                          kMaxJsonDepth));
    }
    open_.push_back(std::move(container));
    return true;
  }

  bool Close() {
    Json container = std::move(open_.back());
    open_.pop_back();
    return Put(std::move(container));
  }

  Json::Numbers* OpenNumbers() {
    return open_.empty() ? nullptr
                         : std::get_if<Json::Numbers>(&open_.back().value);
  }

  bool PutNumber(double number) {
    Json::Numbers* numbers = OpenNumbers();
    if (numbers == nullptr) return Put({number});
    if (++numbers_ > kMaxJsonNumbers)
      return TooMany(kMaxJsonNumbers, "numbers");
    numbers->push_back(number);
    return true;
  }

  bool Put(Json json) {
    const Json::Numbers* numbers = OpenNumbers();
    values_ += 1 + (numbers != nullptr ? std::ssize(*numbers) : 0);
    if (values_ > kMaxJsonValues) return TooMany(kMaxJsonValues, "values");
    if (open_.empty()) {
      root_ = std::move(json);
      return true;
    }
    auto& parent = open_.back().value;
    if (numbers != nullptr) {
      Json::List list(numbers->size());
      for (size_t i = 0; i < list.size(); ++i) list[i].value = (*numbers)[i];
      parent = std::move(list);
    }
    if (auto* list = std::get_if<Json::List>(&parent)) {
      list->push_back(std::move(json));
    } else {
      std::get<Json::Object>(parent).back().value = std::move(json);
    }
    return true;
  }

  absl::string_view text_;
  std::vector<Json> open_;
  Json root_;
  int64_t numbers_ = 0;
  int64_t values_ = 0;
  absl::Status status_;
};

// How many levels of lists and objects there are.
int Depth(const Json& json) {
  int depth = json.As<Json::Numbers>() != nullptr ? 1 : 0;
  if (const auto* list = json.As<Json::List>()) {
    for (const Json& item : *list) depth = std::max(depth, Depth(item) + 1);
  } else if (const auto* object = json.As<Json::Object>()) {
    for (const auto& [key, member] : *object) {
      depth = std::max(depth, Depth(member) + 1);
    }
  }
  return depth;
}

class Printer {
 public:
  explicit Printer(JsonStyle style)
      : readable_(style == JsonStyle::kReadable) {}

  std::string Finish() && { return std::move(text_); }

  void Print(const Json& json) {
    broken_ = readable_ && Depth(json) > 1;
    std::visit([this](const auto& value) { Write(value); }, json.value);
  }

 private:
  void Write(std::monostate /*null*/) { text_ += "null"; }
  void Write(bool value) { text_ += value ? "true" : "false"; }

  void Write(double number) {
    if (number == 0 && std::signbit(number)) {
      text_ += "-0.0";  // Other readers take "-0" for an integer.
    } else if (IsNatural(std::abs(number))) {
      absl::StrAppend(&text_, static_cast<int64_t>(number));
    } else {
      std::array<char, 32> digits;
      text_.append(digits.data(),
                   std::to_chars(digits.begin(), digits.end(), number).ptr);
    }
  }

  void Write(const std::string& text) {
    text_ += '"';
    for (const char c : text) {
      if (static_cast<uint8_t>(c) < 0x20) {
        absl::StrAppendFormat(&text_, "\\u%04x", c);
        continue;
      }
      if (c == '"' || c == '\\') text_ += '\\';
      text_ += c;
    }
    text_ += '"';
  }

  void Write(const Json& json) { Print(json); }
  void Write(const JsonMember& member) {
    Write(member.key);
    text_ += readable_ ? ": " : ":";
    Print(member.value);
  }

  template <typename Item>
  void Write(const std::vector<Item>& items) {
    constexpr bool kObject = std::is_same_v<Item, JsonMember>;
    const bool broken = broken_;
    text_ += kObject ? '{' : '[';
    ++indent_;
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) text_ += readable_ && !broken ? ", " : ",";
      if (broken) NewLine();
      Write(items[i]);
    }
    --indent_;
    if (broken) NewLine();
    text_ += kObject ? '}' : ']';
  }

  void NewLine() {
    text_ += '\n';
    text_.append(2 * indent_, ' ');
  }

  const bool readable_;
  bool broken_ = false;  // Whether the next container has an item a line.
  size_t indent_ = 0;
  std::string text_;
};

}  // namespace

const Json* Json::Find(absl::string_view key) const {
  if (const auto* object = As<Object>()) {
    for (const JsonMember& member : *object) {
      if (member.key == key) return &member.value;
    }
  }
  return nullptr;
}

void Json::Add(std::string key, Json member) {
  if (As<Object>() == nullptr) value = Object();
  std::get<Object>(value).push_back({std::move(key), std::move(member)});
}

absl::Status Json::CheckKeys(
    std::initializer_list<absl::string_view> known) const {
  const auto* object = As<Object>();
  if (object == nullptr) {
    return Invalid("expected an object, with the keys %s",
                   absl::StrJoin(known, ", "));
  }
  for (const auto& [key, member] : *object) {
    if (std::find(known.begin(), known.end(), key) == known.end()) {
      return Invalid("unknown key %s; the keys here are %s", Quote(key),
                     absl::StrJoin(known, ", "));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Json::Text(absl::string_view key) const {
  const Json* member = Find(key);
  const auto* text = member != nullptr ? member->As<std::string>() : nullptr;
  if (text == nullptr) return BadMember(member, key, "a string");
  return *text;
}

absl::StatusOr<int64_t> Json::Whole(absl::string_view key) const {
  const Json* member = Find(key);
  const auto* number = member != nullptr ? member->As<double>() : nullptr;
  if (number == nullptr || !IsNatural(*number)) {
    return BadMember(member, key, "a whole number from 0 to 2^53");
  }
  return static_cast<int64_t>(*number);
}

absl::StatusOr<std::vector<int64_t>> Json::Wholes(absl::string_view key) const {
  const Json* member = Find(key);
  const auto* numbers = member != nullptr ? member->As<Numbers>() : nullptr;
  if (numbers == nullptr || !std::ranges::all_of(*numbers, IsNatural)) {
    return BadMember(member, key, "a list of whole numbers, such as [22]");
  }
  return std::vector<int64_t>(numbers->begin(), numbers->end());
}

absl::StatusOr<const Json::List*> Json::Items(absl::string_view key) const {
  static const auto* const kEmpty = new List();
  const Json* member = Find(key);
  if (member == nullptr) return kEmpty;
  if (const auto* list = member->As<List>()) return list;
  const auto* numbers = member->As<Numbers>();
  if (numbers != nullptr && numbers->empty()) return kEmpty;
  return BadMember(member, key, "a list of objects or names");
}

absl::StatusOr<const Json::Object*> Json::Members(absl::string_view key) const {
  static const auto* const kEmpty = new Object();
  const Json* member = Find(key);
  if (member == nullptr) return kEmpty;
  if (const auto* object = member->As<Object>()) return object;
  return BadMember(member, key, "an object");
}

Json Json::OfWholes(const std::vector<int64_t>& numbers) {
  return {Numbers(numbers.begin(), numbers.end())};
}

absl::StatusOr<Json> ParseJsonText(absl::string_view text) {
  // The parser would take it for the end of the text.
  if (const size_t zero = text.find('\0'); zero != text.npos) {
    return SyntaxError(text, zero, "a zero byte; the file is damaged");
  }
  TreeBuilder builder(text);
  nlohmann::json::sax_parse(text.begin(), text.end(), &builder,
                            nlohmann::json::input_format_t::json,
                            /*strict=*/true, /*ignore_comments=*/true);
  return std::move(builder).Finish();
}

std::string PrintJson(const Json& json, JsonStyle style) {
  Printer printer(style);
  printer.Print(json);
  return std::move(printer).Finish();
}

}  // namespace reflexd
