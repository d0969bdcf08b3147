#pragma once

// Writes a model for other runtimes. See docs/exports.md.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/formats/checkpoint.h"

namespace reflexd {

struct Plan;

enum class ExportFormat { kRltools, kOnnx, kCpp };

struct ExportOptions {
  ExportFormat format = ExportFormat::kOnnx;
  std::string name;           // The model's. Any text.
  std::string cpp_namespace;  // Empty for one that is made from the name.
};

struct Exported {
  std::string bytes;
  // What the format does not record, in sentences for the user.
  std::vector<std::string> notices;
};

// `example` must hold for the graph. Without one, a format that has an example
// gets one from the CPU. What the format cannot hold is FAILED_PRECONDITION,
// and names the layer. Thread-safe, unless the program uses HDF5 meanwhile.
absl::StatusOr<Exported> Export(const Graph& graph,
                                const std::optional<Example>& example,
                                const ExportOptions& options);

// About the most bytes that Export takes for the graph of this plan.
int64_t MemoryToExport(const Plan& plan, ExportFormat format);

absl::Status CheckCppNamespace(absl::string_view name);

}  // namespace reflexd
