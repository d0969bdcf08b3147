#include "core/exports/cpp_text.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/exports/export.h"

namespace reflexd {
namespace exports {

std::string StringLiteral(absl::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    // '?' could start a trigraph, and '*' a comment.
    if (absl::ascii_isprint(c) && !absl::StrContains("\"\\?*", c)) {
      literal += c;
    } else {
      absl::StrAppendFormat(&literal, "\\%03o", static_cast<uint8_t>(c));
    }
  }
  return literal + '"';
}

std::string FloatLiteral(float value) {
  if (std::isnan(value)) return "NAN";
  if (std::isinf(value)) return value < 0 ? "-INFINITY" : "INFINITY";
  char digits[32];
  std::string text(digits, std::to_chars(digits, std::end(digits), value).ptr);
  return text += text.find_first_of(".e") == text.npos ? ".0f" : "f";
}

void AppendArray(absl::string_view name, absl::Span<const float> values,
                 std::string& source) {
  constexpr size_t kPerLine = 7;
  absl::StrAppend(&source, "inline constexpr float ", name, "[", values.size(),
                  "] = {");
  for (size_t i = 0; i < values.size(); ++i) {
    absl::StrAppend(&source, i % kPerLine == 0 ? "\n  " : " ",
                    FloatLiteral(values[i]), ",");
  }
  source += "\n};\n";
}

std::string NamespaceFor(absl::string_view model) {
  std::string name = "reflexd_";
  for (const char c : model.substr(0, 128)) {
    if (absl::ascii_isalnum(c)) {
      name += c;
    } else if (name.back() != '_') {
      name += '_';
    }
  }
  if (name == "reflexd_") return "reflexd_model";
  if (name.back() == '_') name.pop_back();
  return name;
}

}  // namespace exports

absl::Status CheckCppNamespace(absl::string_view name) {
  constexpr absl::string_view kReserved =
      " alignas alignof and and_eq asm auto bitand bitor bool break case catch "
      "char char8_t char16_t char32_t class co_await co_return co_yield compl "
      "concept const const_cast consteval constexpr constinit continue "
      "decltype "
      "default delete do double dynamic_cast else enum explicit export extern "
      "false float for friend goto if inline int long main mutable namespace "
      "new "
      "noexcept not not_eq nullptr operator or or_eq private protected public "
      "register reinterpret_cast requires return short signed sizeof static "
      "static_assert static_cast std struct switch template this thread_local "
      "throw true try typedef typeid typename union unsigned using virtual "
      "void "
      "volatile wchar_t while xor xor_eq ";
  const auto is_identifier = [&](absl::string_view word) {
    return !word.empty() && absl::ascii_isalpha(word[0]) &&
           std::ranges::all_of(
               word,
               [](char c) { return absl::ascii_isalnum(c) || c == '_'; }) &&
           !absl::StrContains(word, "__") &&
           !absl::StrContains(kReserved, absl::StrCat(" ", word, " "));
  };
  const std::vector<absl::string_view> words =
      absl::StrSplit(name.substr(0, 257), "::");
  if (name.size() <= 256 && std::ranges::all_of(words, is_identifier)) {
    return absl::OkStatus();
  }
  return Invalid(
      "%s cannot be a C++ namespace; give identifiers that are not reserved, "
      "as in robot::walk",
      Quote(name));
}

}  // namespace reflexd
