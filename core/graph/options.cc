#include "core/graph/options.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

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
  if (std::abs(value) <= 0x1p53 && value == std::trunc(value)) {
    return static_cast<int64_t>(value);
  }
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
