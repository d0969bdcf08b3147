#pragma once

#include <optional>
#include <string>
#include <utility>

#include "client/cli/command.h"
#include "core/base/status.h"
#include "core/exports/export.h"

namespace reflexd::cli {

// The options of a command that writes a model.
struct FormatArguments {
  std::string format;  // Required if it starts empty.
  std::string cpp_namespace;

  void Declare(Arguments& arguments) {
    arguments.Choice("--format", {"native", "json", "rltools", "onnx", "cpp"},
                     "What to write", format);
    arguments.Value("--namespace", "NAME",
                    "Of a C++ header (default reflexd_ and the model's name)",
                    Arguments::Count::kOptional,
                    [this](const std::string& text) {
                      return CheckCppNamespace(cpp_namespace = text);
                    });
  }

  absl::Status Check() const {
    if (cpp_namespace.empty() || format == "cpp") return absl::OkStatus();
    return Invalid("--namespace is only for --format cpp");
  }

  // Unset for Reflexd's own two.
  std::optional<ExportFormat> foreign() const {
    if (format == "rltools") return ExportFormat::kRltools;
    if (format == "onnx") return ExportFormat::kOnnx;
    if (format == "cpp") return ExportFormat::kCpp;
    return std::nullopt;
  }
};

}  // namespace reflexd::cli
