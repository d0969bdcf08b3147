#include "core/train/probe.h"

#include <algorithm>
#include <numeric>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/plan/lower.h"

namespace reflexd {
namespace {

constexpr double kWorkPerCall = 4096;  // What starting an op is worth.

// How many layers, outputs and states read each value.
std::vector<int> ReaderCounts(const Graph& graph) {
  std::vector<int> readers(graph.values().size());
  for (const Node& node : graph.nodes()) {
    for (const ValueId input : node.inputs) ++readers[input];
  }
  for (const Port& port : graph.outputs()) ++readers[port.value];
  for (const State& state : graph.states()) ++readers[state.next];
  return readers;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Probe>> Probe::Run(
    Backend& backend, const Graph& graph, absl::Span<const Tensor> inputs,
    const ProbeOptions& options) {
  std::unique_ptr<Probe> made(new Probe);
  Probe& probe = *made;
  const ops::Program& program = probe.program_;
  const bool resets = !options.resets.empty() && !graph.states().empty();
  RETURN_IF_ERROR(probe.Derive(graph, options.objective, resets));
  std::vector<absl::Span<const float>> given;
  for (const Tensor& input : inputs) {
    given.emplace_back(input.values);
    if (resets && given.size() == graph.inputs().size())
      given.push_back(options.resets);
  }
  if (given.size() != program.inputs.size() || inputs[0].shape.size() < 2) {
    return Invalid("a probe needs %d tensors [steps, rows, ...]",
                   program.inputs.size() - (resets ? 1 : 0));
  }
  // Without state, steps are just more rows.
  const Shape& shape = inputs[0].shape;
  probe.steps_ = graph.states().empty() ? 1 : shape[0];
  probe.rows_ = shape[0] * shape[1] / probe.steps_;
  ASSIGN_OR_RETURN(probe.engine_, backend.NewEngine());
  RETURN_IF_ERROR(probe.Allocate(graph, options));
  for (size_t i = 0; i < given.size(); ++i) {
    const absl::Span<float> input = probe.All(program.inputs[i]);
    if (given[i].size() != input.size()) {
      return Invalid("tensor %d has %d values where %d are needed", i,
                     given[i].size(), input.size());
    }
    std::ranges::copy(given[i], input.begin());
  }

  const absl::Span<const ops::Op> ops = program.ops;
  RETURN_IF_ERROR(probe.RunSteps(ops.first(probe.forward_ops_), program.states,
                                 /*against_time=*/false, options));
  if (!options.objective) return made;
  const absl::Span<float> each = probe.All(program.outputs[0]);
  const absl::Span<float> seeds = probe.All(probe.backward_.seeds[0]);
  const absl::Span<const float> weights = options.weights;
  const double total =
      weights.empty() ? static_cast<double>(each.size())
                      : std::accumulate(weights.begin(), weights.end(), 0.0);
  for (size_t i = 0; i < each.size(); ++i) {
    const double share = (weights.empty() ? 1 : weights[i]) / total;
    seeds[i] = static_cast<float>(share);
    if (share > 0) probe.objective_ += share * each[i];
  }
  RETURN_IF_ERROR(probe.RunSteps(ops.subspan(probe.forward_ops_),
                                 probe.backward_.carries, /*against_time=*/true,
                                 options));
  return made;
}

absl::Status Probe::Derive(const Graph& graph, const Objective& objective,
                           bool resets) {
  const std::vector<int> readers = ReaderCounts(graph);
  std::vector<ops::BufferId> wanted;
  values_.assign(graph.values().size(), -1);
  const auto keep = [&](const ops::Operands& in, ValueId value,
                        ops::Term& term) {
    // A reshape shares its input's buffer, and would share the gradient that
    // other readers give that.
    const Node& node = graph.nodes()[in.node_index];
    if (!term.storage().shared() && term.buffer == in.inputs[0].buffer &&
        readers[node.inputs[0]] > 1) {
      term = term.emitter->Emit(ops::Map{{}, {term.size()}, {{1}}}, {term},
                                term.shape);
    }
    values_[value] = term.buffer;
    if (!term.storage().shared()) wanted.push_back(term.buffer);
  };
  ASSIGN_OR_RETURN(Lowered lowered, LowerGraph(graph, {.differentiable = true,
                                                       .resets = resets,
                                                       .result = keep}));
  program_ = std::move(lowered.program);
  parameters_ = std::move(lowered.parameters);
  forward_ops_ = program_.ops.size();
  if (!objective) return absl::OkStatus();

  ops::Emitter emitter(program_);
  std::vector<ops::Term> outputs;
  for (const Port& port : graph.outputs()) {
    outputs.push_back(emitter.View(program_.outputs[outputs.size()],
                                   graph.shape(port.value)));
  }
  const ops::Term result =
      objective(outputs, [&](const std::string&, const Shape& shape) {
        ops::Term input = emitter.NewBuffer(ops::Buffer::Kind::kInput, shape);
        program_.inputs.push_back(input.buffer);
        return input;
      });
  program_.outputs = {result.buffer};
  forward_ops_ = program_.ops.size();
  for (size_t n = 0; n < parameters_.size(); ++n) {
    for (size_t p = 0; p < parameters_[n].size(); ++p) {
      if (graph.nodes()[n].parameters[p].trained) {
        wanted.push_back(parameters_[n][p]);
      }
    }
  }
  backward_ = train::AppendBackward(program_, wanted);

  // Where nothing arrives, the gradient is spread out from a constant zero.
  std::set<ops::BufferId> blank;
  for (const ops::Op& op : absl::MakeSpan(program_.ops).subspan(forward_ops_)) {
    if (op.inputs.size() == 1 && op.As<ops::Map>() != nullptr &&
        program_.buffers[op.inputs[0]].shared()) {
      blank.insert(op.outputs[0]);
    }
  }
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (blank.contains(backward_.gradients[i])) continue;
    gradients_[wanted[i]] = backward_.gradients[i];
  }
  return absl::OkStatus();
}

absl::Status Probe::Allocate(const Graph& graph, const ProbeOptions& options) {
  const auto steps = static_cast<double>(steps_);
  const auto rows = static_cast<double>(rows_);
  double work = 0;
  double scratch = 0;
  for (const ops::Op& op : absl::MakeSpan(program_.ops).first(forward_ops_)) {
    work += steps * (kWorkPerCall + rows * WorkOf(program_, op));
    scratch = std::max(scratch, engine_->ScratchBytes(op.primitive, rows_));
  }
  double bytes = scratch;
  for (const ops::Buffer& buffer : program_.buffers) {
    bytes += sizeof(float) * static_cast<double>(buffer.size) *
             (buffer.shared() ? 1 : steps * rows);
  }
  if (bytes > static_cast<double>(options.max_bytes) ||
      work > static_cast<double>(options.max_work)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%d rows need %s and %.3g multiply-adds, and the limits are %s and "
        "%.3g; send fewer",
        steps_ * rows_,
        FormatBytes(static_cast<int64_t>(std::min(bytes, 9e18))), work,
        FormatBytes(options.max_bytes), static_cast<double>(options.max_work)));
  }
  bytes_ = static_cast<int64_t>(bytes);

  const Normalizers normalizers = Normalizers::Of(graph);
  for (const ops::Buffer& buffer : program_.buffers) {
    ASSIGN_OR_RETURN(float* data,
                     engine_->Allocate(buffer.size *
                                       (buffer.shared() ? 1 : steps_ * rows_)));
    addresses_.push_back(data);
    if (buffer.data != nullptr) std::ranges::copy(buffer.data->values, data);
    if (buffer.kind == ops::Buffer::Kind::kNormalizers) {
      std::copy_n(&normalizers.values[buffer.offset], buffer.size, data);
    }
  }
  for (size_t i = 0; i < program_.states.size(); ++i) {
    float* row = addresses_[program_.states[i].current];
    for (int64_t done = 0; done < rows_; ++done) {
      row = std::ranges::copy(graph.states()[i].initial->values, row).out;
    }
  }
  return absl::OkStatus();
}

absl::Status Probe::RunSteps(absl::Span<const ops::Op> ops,
                             absl::Span<const ops::Carry> carries,
                             bool against_time, const ProbeOptions& options) {
  std::vector<ops::Argument> arguments;
  for (int64_t done = 0; done < steps_; ++done) {
    const int64_t step = against_time ? steps_ - 1 - done : done;
    for (const ops::Carry& carry : carries) {
      if (done == 0) break;
      std::copy_n(At(carry.next, against_time ? step + 1 : step - 1),
                  rows_ * program_.buffers[carry.next].size,
                  At(carry.current, step));
    }
    for (const ops::Op& op : ops) {
      if (options.keep_going) RETURN_IF_ERROR(options.keep_going());
      arguments.clear();
      for (const auto* list : {&op.inputs, &op.outputs}) {
        for (const ops::BufferId id : *list) {
          const ops::Buffer& buffer = program_.buffers[id];
          arguments.push_back({At(id, step), buffer.size, buffer.shared()});
        }
      }
      const absl::Span<const ops::Argument> all = arguments;
      RETURN_IF_ERROR(engine_->Run(
          op.primitive,
          {rows_, all.first(op.inputs.size()), all.last(op.outputs.size())}));
    }
  }
  return absl::OkStatus();
}

float* Probe::At(ops::BufferId id, int64_t step) const {
  const ops::Buffer& buffer = program_.buffers[id];
  return addresses_[id] + (buffer.shared() ? 0 : step * rows_ * buffer.size);
}

absl::Span<float> Probe::All(ops::BufferId id) const {
  const ops::Buffer& buffer = program_.buffers[id];
  return absl::MakeSpan(addresses_[id],
                        buffer.size * (buffer.shared() ? 1 : steps_ * rows_));
}

absl::Span<const float> Probe::GradientOf(ops::BufferId id) const {
  const auto found = gradients_.find(id);
  return found == gradients_.end() ? absl::Span<float>() : All(found->second);
}

absl::Span<const float> Probe::values(ValueId value) const {
  return All(values_[value]);
}

absl::Span<const float> Probe::gradient(ValueId value) const {
  return GradientOf(values_[value]);
}

absl::Span<const float> Probe::gradient(size_t node, size_t parameter) const {
  return GradientOf(parameters_[node][parameter]);
}

}  // namespace reflexd
