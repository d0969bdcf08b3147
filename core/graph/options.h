#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"

namespace reflexd {

// A layer's settings as a file holds them.
using OptionValue =
    std::variant<bool, double, std::string, std::vector<double>>;
using Options = std::map<std::string, OptionValue>;

// Reads typed values out of Options and remembers the first problem, so that a
// layer reads all of its settings and then checks once.
class OptionReader {
 public:
  explicit OptionReader(const Options& options) : options_(options) {}

  // A setting without a fallback is required. Numbers are finite.
  bool Bool(const std::string& name, bool fallback);
  double Number(const std::string& name, std::optional<double> fallback = {});
  int64_t Integer(const std::string& name,
                  std::optional<int64_t> fallback = {});
  std::string Text(const std::string& name,
                   std::optional<std::string> fallback = {});
  // Empty when absent.
  std::vector<double> Numbers(const std::string& name);
  // A list of whole numbers; a lone number is a list of one.
  std::vector<int64_t> Integers(
      const std::string& name,
      std::optional<std::vector<int64_t>> fallback = {});
  // The position of the setting among `choices`.
  using Choices = std::initializer_list<const char*>;
  size_t Choice(const std::string& name, Choices choices,
                std::optional<size_t> fallback = {});
  size_t Match(const std::string& name, absl::string_view text,
               Choices choices);

  bool IsText(const std::string& name) const;
  const Options& given() const { return options_; }

  // Unless `met`, it is a problem that the setting "must be `rule`".
  void Require(bool met, const std::string& name, const char* rule);

  // Reports a setting that nothing read, or else the first problem.
  absl::Status Finish() const;

 private:
  template <typename T>
  T Read(const std::string& name, std::optional<T> fallback, const char* kind);

  const Options& options_;
  std::vector<std::string> known_;
  absl::Status status_;
};

}  // namespace reflexd
