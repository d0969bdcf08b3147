#include "core/exports/export.h"

#include <algorithm>
#include <new>

#include "core/base/text.h"
#include "core/exports/writers.h"
#include "core/graph/builder.h"
#include "core/layers/noise.h"
#include "core/plan/plan.h"

namespace reflexd {
namespace exports {

absl::Status CannotHold(absl::string_view format, const Node& node,
                        absl::string_view why) {
  return absl::FailedPreconditionError(
      absl::StrFormat("%s cannot hold layer %s (%s): %s", format,
                      Quote(node.name), node.layer->type(), why));
}

int64_t ConstantCount(const ops::Program& program) {
  int64_t count = 0;
  for (const ops::Buffer& buffer : program.buffers) {
    if (buffer.data != nullptr) count += buffer.size;
  }
  return count;
}

absl::Span<const float> SharedValues(const ops::Buffer& buffer,
                                     const Normalizers& normalizers) {
  if (buffer.data != nullptr) return buffer.data->values;
  return {normalizers.values.data() + buffer.offset,
          static_cast<size_t>(buffer.size)};
}

}  // namespace exports

namespace {

int64_t UntiedParameterCount(const Graph& graph) {
  int64_t count = 0;
  for (const Node& node : graph.nodes()) count += node.ParameterCount();
  return count;
}

}  // namespace

absl::StatusOr<Exported> Export(const Graph& graph,
                                const std::optional<Example>& example,
                                const ExportOptions& options) try {
  for (const Node& node : graph.nodes()) {
    if (node.layer->type() == Noise::kType &&
        static_cast<const Noise&>(*node.layer).always()) {
      return exports::CannotHold(
          "an export", node,
          "it draws random numbers in every step; download the native or the "
          "original file, or upload a model that takes its noise as an input");
    }
  }
  if (options.format == ExportFormat::kOnnx) {
    return exports::WriteOnnx(graph, options.name);
  }
  if (options.format == ExportFormat::kCpp)
    return exports::WriteCppHeader(graph, example, options);
  const int64_t untied = UntiedParameterCount(graph);
  if (untied > kMaxParameterCount) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "RLtools cannot tie weights, and a copy for each layer passes the "
        "limit of %d parameters; export it as ONNX",
        kMaxParameterCount));
  }
  ASSIGN_OR_RETURN(Exported exported, exports::WriteRltools(graph, example));
  if (untied > graph.ParameterCount()) {
    exported.notices.emplace_back(
        "RLtools cannot tie weights, so each layer has a copy of its own.");
  }
  return exported;
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError(
      "writing it needs more memory than is available");
}

int64_t MemoryToExport(const Plan& plan, ExportFormat format) {
  // The file twice over, and the copies that run the example or check it.
  const int64_t bytes_per_value = format == ExportFormat::kOnnx  ? 12
                                  : format == ExportFormat::kCpp ? 48
                                                                 : 24;
  constexpr int64_t kBytesPerOp = 16 << 10;
  constexpr int64_t kBytesForTables = 32 << 20;
  const int64_t parameters = format == ExportFormat::kRltools
                                 ? UntiedParameterCount(*plan.graph)
                                 : plan.graph->ParameterCount();
  int64_t values = std::max(parameters, exports::ConstantCount(plan.program)) +
                   plan.state_size();
  if (format != ExportFormat::kOnnx) {
    values += 2 * (plan.input_size() + plan.output_size()) + plan.arena_size;
  }
  return values * bytes_per_value + kBytesForTables +
         kBytesPerOp * plan.op_runs;
}

}  // namespace reflexd
