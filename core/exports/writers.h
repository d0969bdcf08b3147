#pragma once

// The three writers, and what they share.

#include "core/base/status.h"
#include "core/exports/export.h"
#include "core/plan/plan.h"

namespace reflexd::exports {

absl::StatusOr<Exported> WriteRltools(const Graph& graph,
                                      const std::optional<Example>& example);
absl::StatusOr<Exported> WriteOnnx(const Graph& graph, const std::string& name);
absl::StatusOr<Exported> WriteCppHeader(const Graph& graph,
                                        const std::optional<Example>& example,
                                        const ExportOptions& options);

// The refusal of a layer. `format` is its name in a sentence.
absl::Status CannotHold(absl::string_view format, const Node& node,
                        absl::string_view why);

// The floats in a program's weights and tables.
int64_t ConstantCount(const ops::Program& program);

// Those of a constant, or of a Standardize layer.
absl::Span<const float> SharedValues(const ops::Buffer& buffer,
                                     const Normalizers& normalizers);

}  // namespace reflexd::exports
