#include "core/plan/lower.h"

#include <map>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/standardize.h"
#include "core/ops/terms.h"

namespace reflexd {

absl::StatusOr<Lowered> LowerGraph(const Graph& graph,
                                   const LoweringOptions& options) {
  using enum ops::Buffer::Kind;
  Lowered lowered;
  ops::Program& program = lowered.program;
  ops::Emitter emitter(program);
  std::vector<ops::Term> terms(graph.values().size());
  const auto add_input = [&](const Shape& shape) {
    ops::Term input =
        emitter.NewBuffer(kInput, shape, std::ssize(program.inputs));
    program.inputs.push_back(input.buffer);
    return input;
  };

  for (const Port& port : graph.inputs()) {
    terms[port.value] = add_input(graph.shape(port.value));
  }
  const ops::Term resets = options.resets ? add_input({}) : ops::Term();
  for (const State& state : graph.states()) {
    const ops::Term initial = emitter.Constant(state.initial);
    const ops::Term current = emitter.NewBuffer(kValue, initial.shape);
    lowered.initial_states.push_back(initial.buffer);
    program.states.push_back({current.buffer});
    terms[state.current] =
        options.resets ? Select(resets, initial, current) : current;
  }

  // Tied layers read one buffer, so a backend holds it once, and its gradient
  // is the sum of theirs.
  std::map<const Tensor*, ops::Term> constants;
  const auto constant = [&](const std::shared_ptr<const Tensor>& tensor) {
    const auto [entry, is_new] = constants.try_emplace(tensor.get());
    if (is_new) entry->second = emitter.Constant(tensor);
    return entry->second;
  };

  int64_t normalizers = 0;
  for (const Node& node : graph.nodes()) {
    emitter.set_node(&node);
    ops::Operands in{.emitter = emitter,
                     .output_shape = graph.shape(node.outputs[0]),
                     .node_index = lowered.parameters.size(),
                     .differentiable = options.differentiable,
                     .training = options.training && options.training(node),
                     .explores = options.explores};
    in.noise = [&](ops::NoiseKind kind, const Shape& shape) {
      ops::Term noise = emitter.NewBuffer(kValue, shape);
      program.draws.push_back(
          {noise.buffer, kind, ops::NoiseStream(node.name)});
      return noise;
    };
    for (const ValueId input : node.inputs) in.inputs.push_back(terms[input]);
    const bool swappable = node.layer->type() == Standardize::kType;
    auto& buffers = lowered.parameters.emplace_back();
    for (const Parameter& parameter : node.parameters) {
      const ops::Term& term = in.parameters.emplace_back(
          swappable ? emitter.NewBuffer(kNormalizers, parameter.tensor->shape,
                                        normalizers)
                    : constant(parameter.tensor));
      if (swappable) normalizers += term.size();
      buffers.push_back(term.buffer);
    }
    std::vector<ops::Term> results = node.layer->Emit(in);
    if (!options.may_draw && !program.draws.empty()) {
      return Invalid(
          "layer %s draws random numbers in every step, so the model can only "
          "be served; for anything else, export it with its noise as an input",
          Quote(node.name));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (options.result) options.result(in, node.outputs[i], results[i]);
      terms[node.outputs[i]] = std::move(results[i]);
    }
    if (emitter.generated() > kMaxTableValues) {
      return Invalid(
          "layer %s: the model's masks and tables pass the limit of %d values",
          Quote(node.name), kMaxTableValues);
    }
  }

  emitter.set_node(nullptr);
  for (const Port& port : graph.outputs()) {
    program.outputs.push_back(Batched(terms[port.value]).buffer);
  }
  for (size_t i = 0; i < program.states.size(); ++i) {
    program.states[i].next = Batched(terms[graph.states()[i].next]).buffer;
  }
  return lowered;
}

}  // namespace reflexd
