#include "core/onnx/convert.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/onnx/cache/growing_cache.h"
#include "core/onnx/check/whole_numbers.h"
#include "core/onnx/decide/annotations.h"
#include "core/onnx/decide/batch_axis.h"
#include "core/onnx/decide/lost_memory.h"
#include "core/onnx/decide/outputs.h"
#include "core/onnx/decide/ports.h"
#include "core/onnx/decide/sampling.h"
#include "core/onnx/decide/states.h"
#include "core/onnx/element_types.h"
#include "core/onnx/emit/emit.h"
#include "core/onnx/emit/metadata.h"
#include "core/onnx/fuse/fuse.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {
namespace {

// The type that the file declares for a port, if its value is of that kind.
ElementType PortType(const std::vector<DeclaredPort>& ports,
                     const std::string& name, Type type) {
  const auto port = std::ranges::find(ports, name, &DeclaredPort::name);
  if (port != ports.end() && port->type == type) {
    if (const auto declared = ElementTypeOfOnnxCode(port->type_code))
      return *declared;
  }
  switch (type) {
    case Type::kFloat:
      return ElementType::kFloat32;
    case Type::kBool:
      return ElementType::kBool;
    case Type::kUint8:
      return ElementType::kUint8;
    case Type::kUint32:
    case Type::kUint64:
    case Type::kInt64:
      return ElementType::kInt64;
    default:
      return ElementType::kInt32;
  }
}

class Conversion {
 public:
  Conversion(const Model& model, OnnxOptions options, Budget& budget)
      : model_(model),
        annotations_(model),
        options_(annotations_.Complete(std::move(options))),
        budget_(budget),
        p_(budget, model.has_doubles),
        layer_builder_(p_),
        ports_{.shapes = InputShapes(model.graph.inputs, options_)} {}

  void StartCarryFrom(const Model& start) {
    const std::vector<TracedOutput> outputs = start.graph.inputs.empty()
                                                  ? Trace(start, {}, p_)
                                                  : std::vector<TracedOutput>();
    if (outputs.size() != 1 || outputs[0].term == nullptr ||
        !outputs[0].term->constant() || model_.graph.outputs.size() != 2) {
      Refuse(
          "init_fn.onnx must give one constant, and step_fn.onnx an action and "
          "the next carry");
    }
    first_values_["carry"] = p_.CastExactly(outputs[0].term, Type::kFloat);
    if (options_.states.empty() && options_.not_state.empty()) {
      options_.states = {{"carry", model_.graph.outputs[1].name}};
    }
  }

  OnnxImport Run() && {
    // Up to half may be state. The searches among outputs are quadratic.
    if (std::ssize(model_.graph.outputs) > 2 * kMaxPorts)
      Refuse("the model has more than the limit of %d outputs", kMaxPorts);
    cache_ = GrowingCache::Find(model_, options_, ports_.shapes, p_);
    TraceOneRow();
    if (cache_)
      cache_->CompletePorts(ports_.inputs, ports_.shapes, ports_.outputs);
    states_ = PairStates(ports_.inputs, ports_.outputs, options_);
    if (cache_) cache_->Explain(ports_.inputs, states_);
    for (StatePair& pair : states_.pairs) {
      pair.served &=
          !annotations_.DeclaresState(ports_.inputs[pair.input].name);
    }
    CheckGuessedAxes();
    CheckStateIsCarried();
    notices_.insert(notices_.end(), states_.notices.begin(),
                    states_.notices.end());
    sampling_ = DecideOnSampling(p_, ports_.outputs, states_);
    if (!sampling_.notice.empty()) notices_.push_back(sampling_.notice);
    SetTerms(ports_.outputs, Fuse(p_, sampling_.outputs));
    batched_ = HasBatchAxis(ports_, states_, options_, notices_);
    SetTerms(ports_.outputs, KeepWholeNumbersExact(p_, TermsOf(ports_.outputs),
                                                   DoublesToCheck()));
    Build();
    AddMetadata();
    if (model_.other_float_widths) {
      Note("The file has floats of another width. All is computed in float32.");
    }
    return Annotated(OrRefuse(std::move(layer_builder_.builder()).Build()));
  }

 private:
  template <typename... Args>
  void Note(const absl::FormatSpec<Args...>& format, const Args&... args) {
    notices_.push_back(absl::StrFormat(format, args...));
  }

  void TraceOneRow() {
    for (const Ref input : MakeInputs(model_, ports_.shapes, 1, p_)) {
      ports_.inputs.push_back(
          {model_.graph.inputs[ports_.inputs.size()].name, input});
    }
    const bool resets =
        options_.hidden_state == "reset" ||
        (options_.hidden_state.empty() && IsBareRecurrentNode(model_));
    if (resets || !TraceWithMemory()) Adopt(TraceOutputs(nullptr));
    ReduceToOneRow(model_, options_, budget_, p_, ports_, notices_);
  }

  ChosenOutputs TraceOutputs(LostMemory* memory) {
    Interceptor intercept;
    if (memory) intercept = std::bind_front(&LostMemory::LowerNode, memory);
    const Refs inputs = TermsOf(ports_.inputs);
    return ChooseOutputs(model_, cache_ ? cache_->Trace(inputs, intercept)
                                        : Trace(model_, inputs, p_, intercept));
  }

  void Adopt(ChosenOutputs chosen) {
    if (!chosen.unknown_operators.empty()) {
      Refuse("%s", chosen.Explain());
    }
    if (!chosen.problems.empty()) {
      CheckGuessedAxes();  // A wrong guess is the likelier cause.
      Refuse("%s", chosen.Explain());
    }
    ports_.outputs = std::move(chosen.served);
    metadata_ = std::move(chosen.metadata);
    notices_ = std::move(chosen.notices);
  }

  // Looks for state that the file does not pass on. Returns false if there is
  // none, and the search has left terms that the file does not have.
  bool TraceWithMemory() {
    std::optional<LostMemory> memory(std::in_place, p_, true);
    ChosenOutputs chosen = TraceOutputs(&*memory);
    if (!chosen.problems.empty() && memory->has_stand_ins()) {
      // A product of constants may be weights, which have to be known.
      chosen = TraceOutputs(&memory.emplace(p_, false));
    }
    Adopt(std::move(chosen));
    const std::vector<LostState> lost = memory->Find(TermsOf(ports_.outputs));
    const size_t listed = ports_.outputs.size();
    if (options_.hidden_state == "carry") {
      for (const NamedTerm& input : ports_.inputs) {
        const Ref next = memory->NextValueOf(input.term);
        if (next != nullptr) ports_.outputs.push_back({input.name, next, 0});
      }
    } else if (!lost.empty()) {
      CheckGuessedAxes();  // With a longer sequence, nothing is lost.
    }
    CheckMayCarry(lost, options_);
    for (const LostState& state : lost) AddCarried(state);
    if (ports_.outputs.size() == listed) return !memory->has_stand_ins();
    SetTerms(ports_.outputs, memory->Reconnect(TermsOf(ports_.outputs)));
    return true;
  }

  void AddCarried(const LostState& state) {
    std::string name = absl::StrCat(
        "hidden_state_", ports_.inputs.size() - model_.graph.inputs.size());
    while (std::ranges::count(ports_.inputs, name, &NamedTerm::name) > 0)
      name += '_';
    ports_.inputs.push_back({name, state.input, 0});
    ports_.outputs.push_back({name, state.next, 0});
    ports_.shapes.push_back({state.input->shape});
    first_values_[name] = state.first;
    Note("State %s carries what %s does not pass on. It starts at %s.",
         Quote(name), state.origin,
         IsAllZero(state.first)
             ? "zero"
             : "the file's constant, which is not zero; if the export's trial "
               "step left that in a buffer, export the state as ports instead");
  }

  void CheckStateIsCarried() const {
    if (options_.hidden_state != "carry" || !states_.pairs.empty()) return;
    Refuse(
        "option hidden-state: no state was found that could be carried; leave "
        "the option out if the policy has no memory, and otherwise export its "
        "state as inputs and outputs");
  }

  // One step is the only length that a recurrent policy's sequence can have.
  void CheckGuessedAxes() {
    const bool steps = states_.recurrent || cache_;
    for (size_t i = 0; i < ports_.inputs.size(); ++i) {
      const std::string& symbol = ports_.shapes[i].guessed;
      if (symbol.empty() || (steps && states_.HasInput(i))) continue;
      if (!steps) {
        Refuse(
            "input %s has the axis %s, of no fixed length; give it one with "
            "the option dim=%s=LENGTH, or export with only the batch dynamic",
            Quote(ports_.inputs[i].name), Quote(symbol),
            Printable(symbol.substr(0, 64)));
      }
      Note(
          "Axis %s of input %s is taken to have length 1. The option dim sets "
          "another.",
          Quote(symbol), Quote(ports_.inputs[i].name));
    }
  }

  ExactDoubles DoublesToCheck() {
    if (!model_.has_doubles) return {};
    std::vector<std::pair<Ref, Ref>> states;
    for (const StatePair& pair : states_.pairs) {
      const NamedTerm& input = ports_.inputs[pair.input];
      if (PortType(model_.graph.inputs, input.name, input.term->type) ==
          ElementType::kFloat64) {
        states.emplace_back(input.term, ports_.outputs[pair.output].term);
      }
    }
    return FindExactDoubles(TermsOf(ports_.outputs), states, budget_);
  }

  // Such as the dummy that Godot RL Agents exports.
  bool IsIdle(const StatePair& pair) const {
    const Ref input = ports_.inputs[pair.input].term;
    Refs others = TermsOf(ports_.outputs);
    others.erase(others.begin() + static_cast<int64_t>(pair.output));
    return ports_.outputs[pair.output].term == input &&
           std::ranges::count(Reachable(others), input) == 0;
  }

  Tensor FirstValue(size_t input) {
    const NamedTerm& state = ports_.inputs[input];
    const Shape shape = Squeezed(state.term->shape);
    CheckedSize(shape, kMaxStateSize);
    if (auto declared = annotations_.FirstValue(state.name, shape)) {
      return *std::move(declared);
    }
    const auto found = first_values_.find(state.name);
    if (found == first_values_.end()) return Tensor::Filled(shape, 0);
    Ref first = found->second;
    // The file's constant has a row for each of a fixed batch.
    if (state.listed == 0 && ports_.shapes[input].batch_axis != kNoAxis) {
      first = p_.Slice(first, ports_.shapes[input].batch_axis, 0, 1);
    }
    return {shape, p_.Reshape(first, shape)->values->floats};
  }

  void NoteState(const StatePair& pair) {
    const NamedTerm& input = ports_.inputs[pair.input];
    const NamedTerm& output = ports_.outputs[pair.output];
    if (annotations_.DeclaresState(input.name)) return;
    if (output.listed > 0) {
      Note("Input %s and output %s are session state. They are paired %s.%s",
           Quote(input.name), Quote(output.name), pair.reason,
           pair.served ? " The output is a result too, and stays a port." : "");
    } else if (input.listed > 0) {
      Note("Input %s is session state, as the option hidden-state says.",
           Quote(input.name));
    }
  }

  void Build() {
    GraphBuilder& builder = layer_builder_.builder();
    std::map<Ref, std::string> names;
    for (size_t i = 0; i < ports_.inputs.size(); ++i) {
      const auto& [name, term, listed] = ports_.inputs[i];
      names[term] = name;
      layer_builder_.Reserve(name);
      if (states_.HasInput(i)) continue;
      layer_builder_.Place(
          term,
          OrRefuse(builder.AddInput(
              name, batched_ ? InputRowShape(ports_, i) : term->shape,
              PortType(model_.graph.inputs, name, term->type))),
          RowMajor(term->size()));
    }
    std::vector<NamedTerm> ports = ports_.outputs;
    std::vector<std::pair<ValueId, Ref>> states;
    Refs roots;
    for (const StatePair& pair : states_.pairs) {
      const NamedTerm& input = ports_.inputs[pair.input];
      const NamedTerm& output = ports_.outputs[pair.output];
      if (!pair.served) ports[pair.output].term = nullptr;
      if (!pair.served && IsIdle(pair)) {
        Note("Input %s only passes through to output %s, so both are left out.",
             Quote(input.name), Quote(output.name));
        continue;
      }
      const ValueId state =
          OrRefuse(builder.AddState(input.name, FirstValue(pair.input)));
      layer_builder_.Place(input.term, state, RowMajor(input.term->size()));
      states.emplace_back(state, output.term);
      roots.push_back(output.term);
      NoteState(pair);
    }
    std::erase_if(ports, [](const NamedTerm& port) {
      return port.term == nullptr || port.listed == 0;
    });
    for (const NamedTerm& port : ports) roots.push_back(port.term);

    Emit(p_, layer_builder_, roots, names, sampling_.always);
    for (const auto& [state, next] : states) {
      OrRefuse(builder.SetNextState(
          state, layer_builder_.Get(next, RowMajor(next->size()),
                                    Squeezed(next->shape))));
    }
    for (const NamedTerm& port : ports) {
      const ValueId value = layer_builder_.Get(
          port.term, RowMajor(port.term->size()),
          batched_ ? OutputRowShape(model_, ports_, port) : port.term->shape);
      OrRefuse(builder.AddOutput(
          port.name, value,
          PortType(model_.graph.outputs, port.name, port.term->type)));
    }
  }

  void AddMetadata() {
    if (cache_) std::ranges::copy(cache_->Metadata(), back_inserter(metadata_));
    for (const auto& entry : model_.metadata) {
      if (!Annotations::Consumes(entry.first)) metadata_.push_back(entry);
    }
    std::ranges::copy(EmitMetadata(metadata_, layer_builder_.builder()),
                      back_inserter(notices_));
  }

  OnnxImport Annotated(Graph plain) {
    OnnxImport result{.graph = annotations_.WithCounts(std::move(plain)),
                      .notices = annotations_.Notices()};
    result.notices.insert(result.notices.end(), notices_.begin(),
                          notices_.end());
    if (!annotations_.has_example()) return result;
    if (sampling_.always && !annotations_.ExampleHasKeyedNoise()) {
      result.notices.emplace_back(
          "The example is left out, since other random numbers made it.");
      return result;
    }
    const Graph& graph = result.graph;
    result.example_inputs =
        annotations_.ExampleOf(graph, graph.inputs(), "input");
    result.example_outputs =
        annotations_.ExampleOf(graph, graph.outputs(), "output");
    return result;
  }

  const Model& model_;
  const Annotations annotations_;
  OnnxOptions options_;
  Budget& budget_;
  Program p_;
  LayerBuilder layer_builder_;
  TracedPorts ports_;
  std::unique_ptr<GrowingCache> cache_;  // Null if the file has none.
  States states_;
  Sampling sampling_;
  bool batched_ = false;
  std::map<std::string, Ref> first_values_;  // Of states; zeros if absent.
  MetadataEntries metadata_;
  std::vector<std::string> notices_;
};

}  // namespace

OnnxImport Convert(const Model& model, const std::optional<Model>& start,
                   OnnxOptions options, Budget& budget) {
  Conversion conversion(model, std::move(options), budget);
  if (start) conversion.StartCarryFrom(*start);
  return std::move(conversion).Run();
}

}  // namespace reflexd::onnx_import
