#pragma once

#include <functional>
#include <string>

#include "absl/strings/str_replace.h"
#include "absl/types/span.h"
#include "client/cli/command.h"

namespace reflexd::cli {

// A message's field that is an option of the same name, with '-' for '_'.
struct FieldOption {
  const char* field;
  const char* placeholder;
  const char* help;
};

using FieldSetter = std::function<absl::Status(const std::string& field,
                                               const std::string& text)>;

inline void DeclareFields(Arguments& arguments,
                          absl::Span<const FieldOption> options,
                          const FieldSetter& set) {
  for (const auto& [field, placeholder, help] : options) {
    arguments.Value("--" + absl::StrReplaceAll(field, {{"_", "-"}}),
                    placeholder, help, Arguments::Count::kOptional,
                    [set, field = std::string(field)](const std::string& text) {
                      return set(field, text);
                    });
  }
}

}  // namespace reflexd::cli
