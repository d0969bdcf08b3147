#include "core/graph/options.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

bool IsWhole(double x) { return std::abs(x) <= 0x1p53 && x == std::trunc(x); }

}  // namespace

template <typename T>
T OptionReader::Read(const std::string& name, std::optional<T> fallback,
                     const char* kind) {
  known_.push_back(name);
  const auto found = options_.find(name);
  if (found == options_.end()) {
    if (fallback) return *std::move(fallback);
    status_.Update(Invalid("the option '%s' is missing; give %s", name, kind));
  } else if (const T* value = std::get_if<T>(&found->second)) {
    return *value;
  } else {
    status_.Update(Invalid("the option '%s' must be %s", name, kind));
  }
  return T{};
}

bool OptionReader::Bool(const std::string& name, bool fallback) {
  return Read<bool>(name, fallback, "true or false");
}

double OptionReader::Number(const std::string& name,
                            std::optional<double> fallback) {
  const auto value = Read<double>(name, fallback, "a number");
  if (std::isfinite(value)) return value;
  status_.Update(Invalid("the option '%s' must be finite", name));
  return 0;
}

int64_t OptionReader::Integer(const std::string& name,
                              std::optional<int64_t> fallback) {
  const auto value = Read<double>(name, fallback, "a whole number");
  if (IsWhole(value)) return static_cast<int64_t>(value);
  status_.Update(
      Invalid("the option '%s' must be a whole number, not %g", name, value));
  return 0;
}

std::string OptionReader::Text(const std::string& name,
                               std::optional<std::string> fallback) {
  return Read<std::string>(name, std::move(fallback), "a string");
}

std::vector<double> OptionReader::Numbers(const std::string& name) {
  auto values = Read<std::vector<double>>(name, std::vector<double>(),
                                          "a list of numbers");
  if (!std::ranges::all_of(values, [](double x) { return std::isfinite(x); })) {
    status_.Update(Invalid("the option '%s' must be finite", name));
  }
  return values;
}

std::vector<int64_t> OptionReader::Integers(
    const std::string& name, std::optional<std::vector<int64_t>> fallback) {
  const auto found = options_.find(name);
  if (found == options_.end() && fallback) {
    known_.push_back(name);
    return *std::move(fallback);
  }
  if (found != options_.end() &&
      std::holds_alternative<double>(found->second)) {
    return {Integer(name)};
  }
  std::vector<int64_t> values;
  for (const double value :
       Read<std::vector<double>>(name, {}, "whole numbers")) {
    Require(IsWhole(value), name, "whole numbers");
    values.push_back(IsWhole(value) ? static_cast<int64_t>(value) : 0);
  }
  return values;
}

size_t OptionReader::Choice(const std::string& name, Choices choices,
                            std::optional<size_t> fallback) {
  const std::string kind = "one of " + absl::StrJoin(choices, ", ");
  std::optional<std::string> text;
  if (fallback) text = choices.begin()[*fallback];
  return Match(name, Read(name, std::move(text), kind.c_str()), choices);
}

size_t OptionReader::Match(const std::string& name, absl::string_view text,
                           Choices choices) {
  for (size_t i = 0; i < choices.size(); ++i) {
    if (text == choices.begin()[i]) return i;
  }
  status_.Update(Invalid("unknown %s %s; use one of %s", name, Quote(text),
                         absl::StrJoin(choices, ", ")));
  return 0;
}

bool OptionReader::IsText(const std::string& name) const {
  const auto found = options_.find(name);
  return found != options_.end() &&
         std::holds_alternative<std::string>(found->second);
}

void OptionReader::Require(bool met, const std::string& name,
                           const char* rule) {
  if (!met) status_.Update(Invalid("the option '%s' must be %s", name, rule));
}

absl::Status OptionReader::Finish() const {
  for (const auto& [name, value] : options_) {
    if (std::ranges::find(known_, name) == known_.end()) {
      return Invalid("unknown option %s; this layer takes %s", Quote(name),
                     known_.empty() ? "none" : absl::StrJoin(known_, ", "));
    }
  }
  return status_;
}

}  // namespace reflexd
