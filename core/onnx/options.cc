#include "core/onnx/options.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/builder.h"

namespace reflexd {
namespace {

absl::Status CheckOptionName(const std::string& name,
                             bool before_equals = false) {
  if (!name.empty() && name.size() <= kMaxNameBytes &&
      Printable(name) == name &&
      !(before_equals && absl::StrContains(name, '='))) {
    return absl::OkStatus();
  }
  return Invalid("%s is not a name of 1 to %d printable bytes%s", Quote(name),
                 kMaxNameBytes, before_equals ? " without '='" : "");
}

absl::Status CheckHiddenState(absl::string_view value) {
  if (value == "carry" || value == "reset") return absl::OkStatus();
  return Invalid("the hidden state can be 'carry' or 'reset', not %s",
                 Quote(value));
}

}  // namespace

bool OnnxOptions::Has(absl::string_view key) {
  return key == "state" || key == "not-state" || key == "batch-axis" ||
         key == "dim" || key == "hidden-state" || key == "cache-length";
}

absl::Status OnnxOptions::Set(absl::string_view key, absl::string_view value) {
  const std::pair<std::string, std::string> sides =
      absl::StrSplit(value, absl::MaxSplits('=', 1));
  if (key == "not-state") {
    not_state.emplace_back(value);
  } else if (key == "state") {
    if (sides.second.empty()) {
      return Invalid("%s is not INPUT=OUTPUT, such as h_in=h_out",
                     Quote(value));
    }
    states.push_back(sides);
  } else if (key == "hidden-state") {
    RETURN_IF_ERROR(CheckHiddenState(value));
    hidden_state = std::string(value);
  } else if (key == "cache-length") {
    if (!absl::SimpleAtoi(value, &cache_length) || cache_length == 0) {
      return Invalid("%s is not a length, such as 256", Quote(value));
    }
  } else if (key == "dim") {
    if (!absl::SimpleAtoi(sides.second, &dimensions[sides.first])) {
      return Invalid("%s is not NAME=LENGTH, such as time=8", Quote(value));
    }
  } else if (key != "batch-axis") {
    return Invalid("%s is not an ONNX option", Quote(key));
  } else if (!absl::SimpleAtob(value, &batch_axis.emplace())) {
    return Invalid("%s is not true or false", Quote(value));
  }
  return Check();
}

std::vector<std::pair<std::string, std::string>> OnnxOptions::Settings() const {
  std::vector<std::pair<std::string, std::string>> settings;
  for (const auto& [input, output] : states) {
    settings.emplace_back("state", absl::StrCat(input, "=", output));
  }
  for (const std::string& port : not_state) {
    settings.emplace_back("not-state", port);
  }
  if (batch_axis) {
    settings.emplace_back("batch-axis", *batch_axis ? "true" : "false");
  }
  for (const auto& [name, length] : dimensions) {
    settings.emplace_back("dim", absl::StrCat(name, "=", length));
  }
  if (!hidden_state.empty())
    settings.emplace_back("hidden-state", hidden_state);
  if (cache_length != 0)
    settings.emplace_back("cache-length", absl::StrCat(cache_length));
  return settings;
}

absl::Status OnnxOptions::Check() const {
  if (states.size() + not_state.size() + dimensions.size() > kMaxPorts) {
    return Invalid("there are more than the limit of %d ONNX options",
                   kMaxPorts);
  }
  for (const auto& [input, output] : states) {
    RETURN_IF_ERROR(CheckOptionName(input, true));
    RETURN_IF_ERROR(CheckOptionName(output));
  }
  for (const std::string& port : not_state)
    RETURN_IF_ERROR(CheckOptionName(port));
  for (const auto& [name, length] : dimensions) {
    RETURN_IF_ERROR(CheckOptionName(name, true));
    if (length < 1 || length > kMaxValueSize) {
      return Invalid("the length of %s must be from 1 to %d", Quote(name),
                     kMaxValueSize);
    }
  }
  if (cache_length < 0 || cache_length > kMaxCacheLength) {
    return Invalid("the cache length must be from 1 to %d", kMaxCacheLength);
  }
  return hidden_state.empty() ? absl::OkStatus()
                              : CheckHiddenState(hidden_state);
}

}  // namespace reflexd
