// The frame of the C++ header: its interface, its weights and its example.

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/base/sha256.h"
#include "core/base/text.h"
#include "core/exports/cpp_kernels.h"
#include "core/exports/cpp_step.h"
#include "core/exports/cpp_text.h"
#include "core/exports/example.h"
#include "core/exports/writers.h"
#include "core/formats/digest.h"
#include "core/formats/interface.h"

namespace reflexd::exports {
namespace {

// Compilers take hundreds of bytes for each.
constexpr int64_t kMaxHeaderValues = int64_t{1} << 24;
// The example takes room on the microcontroller too.
constexpr int64_t kHeaderExampleSteps = 8;
constexpr int64_t kHeaderExampleValues = 2048;
// Of a port's largest value, and of 1. An imported example may be off by 2e-4.
constexpr float kRelativeTolerance = 1e-3F;
constexpr float kAbsoluteTolerance = 1e-5F;

constexpr char kHeaderStart[] =
    R"(// The policy @NAME@, written by Reflexd. It is C++17, needs only
// the C library's math and memcpy, and never allocates.
//
//   static @NAMESPACE@::State state;
//   @NAMESPACE@::reset(state);
//   bool ok = @NAMESPACE@::step(state, input, output);

#ifndef REFLEXD_MODEL_@ID@
#define REFLEXD_MODEL_@ID@

#include <math.h>
#include <stdint.h>
#include <string.h>

namespace @NAMESPACE@ {
// So that a linker cannot mix up two models in one namespace.
inline namespace model_@ID@ {
)";

constexpr char kHeaderInterface[] = R"(
using Index = int32_t;

inline constexpr char kName[] = @NAME@;
inline constexpr char kWeightsDigest[] = "@DIGEST@";

// Where a port's values lie in `input` or `output`. They are row-major.
struct Port {
  const char* name;
  Index offset;
  Index size;
  // Null, or the names of its elements or of its last axis, and then a null.
  const char* const* element_names;
};
@ELEMENT_NAMES@inline constexpr Port kInputs[] = {
@INPUTS@};
inline constexpr Port kOutputs[] = {
@OUTPUTS@};
inline constexpr Index kInputSize = @INPUT_SIZE@;
inline constexpr Index kOutputSize = @OUTPUT_SIZE@;

// All the memory that one robot needs. A copy is a snapshot.
struct State {
  float carried[@CARRIED_SIZE@];  // From one step to the next.
  float scratch[@SCRATCH_SIZE@];
};

// Starts an episode. Call it before the first step.
inline void reset(State& state);

// Reads kInputSize floats and writes kOutputSize. If an input or a result is
// not finite, or an id is out of range, it returns false and leaves the output
// and the episode as they were.
inline bool step(State& state, const float* input, float* output);

// Whether this build reproduces the example below. It resets the state.
inline bool check_example(State& state);

// The first steps of an episode, one after another.
namespace example {
inline constexpr Index kSteps = @STEPS@;
)";

constexpr char kHeaderEnd[] = R"(
inline bool run(const float* input, [[maybe_unused]] float* carried,
                [[maybe_unused]] float* s, float* output) {
  if (!all_finite(input, kInputSize)) return false;
@STEP@  return true;
}

}  // namespace detail

inline void reset(State& state) {
  detail::copy(detail::kInitialState, @CARRIED_SIZE@, state.carried);
}

inline bool step(State& state, const float* input, float* output) {
  return detail::run(input, state.carried, state.scratch, output);
}

inline bool check_example(State& state) {
  float* output = state.scratch + @ARENA_SIZE@;
  bool good = true;
  reset(state);
  for (Index t = 0; good && t < example::kSteps; ++t) {
    good = step(state, example::kInput + t * kInputSize, output);
    const float* expected = example::kOutput + t * kOutputSize;
    const float* tolerance = example::kTolerance;
    for (const Port& port : kOutputs) {
      for (Index i = port.offset; good && i < port.offset + port.size; ++i) {
        good = fabsf(output[i] - expected[i]) <= *tolerance;
      }
      ++tolerance;
    }
  }
  reset(state);
  return good;
}

}  // inline namespace
}  // namespace @NAMESPACE@

#endif
)";

// Appends the arrays that the table points to, if any, to `arrays`.
std::string PortTable(const Graph& graph, const std::vector<Port>& ports,
                      const std::vector<ElementNames>& names,
                      absl::string_view side, std::string& arrays) {
  std::string table;
  int64_t offset = 0;
  for (size_t i = 0; i < ports.size(); ++i) {
    const Port& port = ports[i];
    std::string array = "nullptr";
    if (!names[i].empty()) {
      array = absl::StrCat("k", side, i, "Names");
      absl::StrAppend(&arrays, "inline constexpr const char* ", array,
                      "[] = {\n");
      for (const std::string& name : names[i])
        absl::StrAppend(&arrays, "    ", StringLiteral(name), ",\n");
      arrays += "    nullptr};\n";
    }
    absl::StrAppendFormat(
        &table, "    {%s, %d, %d, %s},  // %s %s\n", StringLiteral(port.name),
        offset, graph.size(port.value), array, ElementTypeName(port.type),
        ShapeText(graph.shape(port.value)));
    offset += graph.size(port.value);
  }
  return table;
}

// Where each of the header's steps is in a tensor [T, B, ...]: the first row's
// steps, or for a model without state any rows.
std::vector<int64_t> ExampleRows(const Plan& plan, const Shape& shape,
                                 int64_t most) {
  const int64_t stride = plan.state_size() > 0 ? shape[1] : 1;
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < shape[0] * shape[1] && std::ssize(rows) < most;
       row += stride) {
    rows.push_back(row);
  }
  return rows;
}

std::vector<float> Interleaved(const std::vector<Tensor>& ports,
                               const std::vector<int64_t>& rows) {
  std::vector<float> values;
  for (const int64_t row : rows) {
    for (const Tensor& port : ports) {
      const int64_t size = ElementCount(absl::MakeSpan(port.shape).subspan(2));
      const auto first = port.values.begin() + row * size;
      values.insert(values.end(), first, first + size);
    }
  }
  return values;
}

void AppendExample(const Example& example, const std::vector<int64_t>& rows,
                   std::string& source) {
  AppendArray("kInput", Interleaved(example.inputs, rows), source);
  AppendArray("kOutput", Interleaved(example.outputs, rows), source);
  std::vector<float> tolerances;
  for (const Tensor& port : example.outputs) {
    const auto [lowest, highest] = std::ranges::minmax(port.values);
    tolerances.push_back(kAbsoluteTolerance +
                         kRelativeTolerance * std::max(-lowest, highest));
  }
  source += "// For each output port.\n";
  AppendArray("kTolerance", tolerances, source);
  source += "}  // namespace example\n";
}

void AppendConstants(const Plan& plan, std::string& source) {
  std::vector<float> initial = plan.initial_state;
  if (initial.empty()) initial = {0};  // C++ has no empty arrays.
  AppendArray("kInitialState", initial, source);
  std::set<ops::BufferId> written;
  for (const ops::Op& op : plan.program.ops) {
    for (const ops::BufferId id : op.inputs) {
      const ops::Buffer& buffer = plan.program.buffers[id];
      if (!buffer.shared() || !written.insert(id).second) continue;
      AppendArray(ConstantName(id), SharedValues(buffer, plan.normalizers),
                  source);
    }
  }
}

}  // namespace

absl::StatusOr<Exported> WriteCppHeader(const Graph& graph,
                                        const std::optional<Example>& given,
                                        const ExportOptions& options) {
  const std::string space = options.cpp_namespace.empty()
                                ? NamespaceFor(options.name)
                                : options.cpp_namespace;
  RETURN_IF_ERROR(CheckCppNamespace(space));
  ASSIGN_OR_RETURN(const auto plan,
                   MakePlan(graph, Acting::kPlain, Loops::kSpelledOut));
  const int64_t steps =
      AffordableSteps(*plan, kHeaderExampleSteps, kHeaderExampleValues);
  const int64_t values = ConstantCount(plan->program) + plan->state_size() +
                         std::ssize(plan->normalizers.values) +
                         steps * (plan->input_size() + plan->output_size());
  if (values > kMaxHeaderValues) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "a C++ header would hold %d numbers, and the limit is %d; use ONNX",
        values, kMaxHeaderValues));
  }
  ASSIGN_OR_RETURN(const std::string step, StepStatements(*plan));
  std::optional<Example> made;
  if (!given) {
    ASSIGN_OR_RETURN(made, MakeExample(plan, steps, 1));
  }
  const Example& example = given ? *given : *made;
  const std::vector<int64_t> rows =
      ExampleRows(*plan, example.inputs[0].shape, steps);

  ASSIGN_OR_RETURN(const Interface interface, Interface::Of(graph));
  std::string names;
  // One pass, so text that looks like a placeholder stays as it is.
  std::map<std::string, std::string> fields = {
      {"@NAME@", StringLiteral(options.name)},
      {"@NAMESPACE@", space},
      {"@DIGEST@", WeightsDigest(graph)},
      {"@INPUTS@",
       PortTable(graph, graph.inputs(), interface.inputs, "Input", names)},
      {"@OUTPUTS@",
       PortTable(graph, graph.outputs(), interface.outputs, "Output", names)},
      {"@ELEMENT_NAMES@", names},
      {"@INPUT_SIZE@", absl::StrCat(plan->input_size())},
      {"@OUTPUT_SIZE@", absl::StrCat(plan->output_size())},
      {"@CARRIED_SIZE@",
       absl::StrCat(std::max<int64_t>(plan->state_size(), 1))},
      {"@ARENA_SIZE@", absl::StrCat(plan->arena_size)},
      {"@SCRATCH_SIZE@", absl::StrCat(plan->arena_size + plan->output_size())},
      {"@STEPS@", absl::StrCat(rows.size())},
      {"@STEP@", step}};
  std::string source = absl::StrReplaceAll(kHeaderInterface, fields);
  AppendExample(example, rows, source);
  source += "\nnamespace detail {\n\n";
  AppendConstants(*plan, source);
  const std::string end = absl::StrReplaceAll(kHeaderEnd, fields);
  absl::StrAppend(&source, KernelsFor(end), end);
  fields["@ID@"] = Sha256Hex(source).substr(0, 16);
  source.insert(0, absl::StrReplaceAll(kHeaderStart, fields));
  return Exported{std::move(source)};
}

}  // namespace reflexd::exports
