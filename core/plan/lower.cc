#include "core/plan/lower.h"

#include <map>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/layers/standardize.h"
#include "core/ops/terms.h"
#include "core/plan/repeat.h"

namespace reflexd {
namespace {

class GraphLowering {
 public:
  GraphLowering(const Graph& graph, const LoweringOptions& options)
      : graph_(graph),
        options_(options),
        terms_(graph.values().size()),
        parameters_(graph.nodes().size()) {}

  absl::StatusOr<Lowered> Run() && {
    AddInputsAndStates();
    // A loop's layers wait for its end, by which all that they read is there.
    std::map<ValueId, std::vector<const Node*>> loops;
    for (const Node& node : graph_.nodes()) {
      AddParameters(node);
      if (const ValueId loop = graph_.values()[node.outputs[0]].loop;
          loop != kNoLoop) {
        loops[loop].push_back(&node);
      } else if (node.layer->ends_loop()) {
        RETURN_IF_ERROR(AddLoop(loops.at(node.inputs[0]), node));
      } else {
        RETURN_IF_ERROR(AddLayer(node, InputsOf(node)));
      }
    }
    emitter_.set_node(nullptr);
    for (const Port& port : graph_.outputs()) {
      program_.outputs.push_back(Batched(terms_[port.value]).buffer);
    }
    for (size_t i = 0; i < program_.states.size(); ++i) {
      program_.states[i].next = Batched(terms_[graph_.states()[i].next]).buffer;
    }
    return std::move(lowered_);
  }

 private:
  using Kind = ops::Buffer::Kind;
  using Terms = std::vector<ops::Term>;

  size_t IndexOf(const Node& node) const {
    return &node - graph_.nodes().data();
  }

  Terms InputsOf(const Node& node) const {
    Terms inputs;
    for (const ValueId input : node.inputs) inputs.push_back(terms_[input]);
    return inputs;
  }

  ops::Term NewInput(const Shape& shape) {
    ops::Term input =
        emitter_.NewBuffer(Kind::kInput, shape, std::ssize(program_.inputs));
    program_.inputs.push_back(input.buffer);
    return input;
  }

  void AddInputsAndStates() {
    for (const Port& port : graph_.inputs()) {
      terms_[port.value] = NewInput(graph_.shape(port.value));
    }
    const ops::Term resets = options_.resets ? NewInput({}) : ops::Term();
    for (const State& state : graph_.states()) {
      const ops::Term initial = emitter_.Constant(state.initial);
      const ops::Term current = emitter_.NewBuffer(Kind::kValue, initial.shape);
      lowered_.initial_states.push_back(initial.buffer);
      program_.states.push_back({current.buffer});
      terms_[state.current] =
          options_.resets ? Select(resets, initial, current) : current;
    }
  }

  void AddParameters(const Node& node) {
    auto& buffers = lowered_.parameters.emplace_back();
    for (const Parameter& parameter : node.parameters) {
      ops::Term& term = parameters_[IndexOf(node)].emplace_back();
      if (node.layer->type() == Standardize::kType) {
        term = emitter_.NewBuffer(Kind::kNormalizers, parameter.tensor->shape,
                                  normalizers_);
        normalizers_ += term.size();
      } else {
        const auto [entry, is_new] =
            constants_.try_emplace(parameter.tensor.get());
        if (is_new) entry->second = emitter_.Constant(parameter.tensor);
        term = entry->second;
      }
      buffers.push_back(term.buffer);
    }
  }

  // In a loop, one draw has the numbers of all turns.
  ops::Term NoiseOf(const Node& node, ops::NoiseKind kind, const Shape& shape) {
    const int64_t size = ElementCount(shape);
    const auto [entry, is_new] = draws_.try_emplace(&node);
    ops::Term& all = entry->second;
    if (is_new) {
      all = emitter_.NewBuffer(Kind::kValue, {turns_, size});
      program_.draws.push_back({all.buffer, kind, ops::NoiseStream(node.name)});
    }
    if (turns_ == 1) return Reshape(all, shape);
    return emitter_.Emit(ops::Lookup{.length = turns_, .inner = size},
                         {all, Batched(turn_)}, shape);
  }

  ops::Operands OperandsOf(const Node& node, Terms inputs) {
    emitter_.set_node(&node);
    return {.emitter = emitter_,
            .inputs = std::move(inputs),
            .parameters = parameters_[IndexOf(node)],
            .output_shape = graph_.shape(node.outputs[0]),
            .node_index = IndexOf(node),
            .differentiable = options_.differentiable,
            .training = options_.training && options_.training(node),
            .explores = options_.explores,
            .noise =
                [this, &node](ops::NoiseKind kind, const Shape& shape) {
                  return NoiseOf(node, kind, shape);
                },
            .turn = turn_};
  }

  absl::Status AddLayer(const Node& node, Terms inputs) {
    const ops::Operands in = OperandsOf(node, std::move(inputs));
    return Keep(node, in, node.layer->Emit(in));
  }

  absl::Status Keep(const Node& node, const ops::Operands& in, Terms results) {
    if (!options_.may_draw && !program_.draws.empty()) {
      return Invalid(
          "layer %s draws random numbers in every step, so the model can only "
          "be served; for anything else, export it with its noise as an input",
          Quote(node.name));
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (options_.result) options_.result(in, node.outputs[i], results[i]);
      terms_[node.outputs[i]] = std::move(results[i]);
    }
    if (emitter_.generated() > kMaxTableValues) {
      return Invalid(
          "layer %s: the model's masks and tables pass the limit of %d values",
          Quote(node.name), kMaxTableValues);
    }
    return absl::OkStatus();
  }

  // The first of `layers` starts the loop.
  absl::Status AddLoop(const std::vector<const Node*>& layers,
                       const Node& end) {
    const Node& start = *layers[0];
    turns_ = start.layer->turns();
    const bool repeats = options_.loops == Loops::kRepeated && turns_ > 1;
    if (!repeats) {
      spelled_out_ += turns_ * (std::ssize(layers) + std::ssize(end.inputs));
      if (spelled_out_ > kMaxNodes) {
        return Invalid(
            "loop %s: training, analysis and exports spell a loop's turns out, "
            "which here passes the limit of %d layers; give it fewer turns",
            Quote(start.name), kMaxNodes);
      }
    }
    const auto emit_turn = [&](const ops::Term& turn,
                               const Terms& carried) -> absl::StatusOr<Terms> {
      turn_ = turn;
      for (const Node* node : layers) {
        RETURN_IF_ERROR(
            AddLayer(*node, node == &start ? carried : InputsOf(*node)));
      }
      return end.layer->Emit(OperandsOf(end, InputsOf(end)));
    };
    emitter_.set_node(&start);
    ASSIGN_OR_RETURN(Terms results,
                     (repeats ? RepeatTurn : SpellTurnsOut)(
                         emitter_, turns_, InputsOf(start), emit_turn));
    turns_ = 1;
    turn_ = {};
    return Keep(end, OperandsOf(end, InputsOf(end)), std::move(results));
  }

  const Graph& graph_;
  const LoweringOptions& options_;
  Lowered lowered_;
  ops::Program& program_ = lowered_.program;
  ops::Emitter emitter_{program_};
  Terms terms_;                    // For each value.
  std::vector<Terms> parameters_;  // For each node.
  // Tied layers read one buffer, so a backend holds it once, and its gradient
  // is the sum of theirs.
  std::map<const Tensor*, ops::Term> constants_;
  std::map<const Node*, ops::Term> draws_;
  int64_t normalizers_ = 0;
  int64_t spelled_out_ = 0;  // Layers in loops.
  // Of the loop that is being lowered.
  int64_t turns_ = 1;
  ops::Term turn_;
};

}  // namespace

absl::StatusOr<Lowered> LowerGraph(const Graph& graph,
                                   const LoweringOptions& options) {
  return GraphLowering(graph, options).Run();
}

}  // namespace reflexd
