#include "core/onnx/convert.h"

#include <algorithm>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/graph/metadata.h"
#include "core/onnx/cache/growing_cache.h"
#include "core/onnx/check/whole_numbers.h"
#include "core/onnx/decide/annotations.h"
#include "core/onnx/decide/lost_memory.h"
#include "core/onnx/decide/outputs.h"
#include "core/onnx/decide/ports.h"
#include "core/onnx/decide/rows.h"
#include "core/onnx/decide/sampling.h"
#include "core/onnx/decide/states.h"
#include "core/onnx/element_types.h"
#include "core/onnx/emit/emit.h"
#include "core/onnx/fuse/fuse.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {
namespace {

// GetModel has to fit a client's default limit of 4 MiB.
constexpr size_t kMaxMetadataBytes = size_t{2} << 20;
constexpr size_t kMaxMetadataEntries = 4096;
// GetModel leaves attachments out, but a native file's header has to hold them.
constexpr size_t kMaxAttachmentBytes = size_t{64} << 20;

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

// Other text may grow sixfold when it is stored as JSON.
bool IsBase64(absl::string_view text) {
  return std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || c == '+' || c == '/' || c == '=';
  });
}

void SetTerms(std::vector<NamedTerm>& ports, const Refs& terms) {
  for (size_t i = 0; i < ports.size(); ++i) ports[i].term = terms[i];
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
        shapes_(InputShapes(model.graph.inputs, options_)) {}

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
    cache_ = GrowingCache::Find(model_, options_, shapes_, p_);
    TraceOneRow();
    if (cache_) cache_->CompletePorts(inputs_, shapes_, outputs_);
    states_ = PairStates(inputs_, outputs_, options_);
    if (cache_) cache_->Explain(inputs_, states_);
    for (StatePair& pair : states_.pairs) {
      pair.served &= !annotations_.DeclaresState(inputs_[pair.input].name);
    }
    CheckGuessedAxes();
    CheckStateIsCarried();
    notices_.insert(notices_.end(), states_.notices.begin(),
                    states_.notices.end());
    sampling_ = DecideOnSampling(p_, outputs_, states_);
    if (!sampling_.notice.empty()) notices_.push_back(sampling_.notice);
    SetTerms(outputs_, Fuse(p_, sampling_.outputs));
    DecideOnBatchAxis();
    SetTerms(outputs_,
             KeepWholeNumbersExact(p_, TermsOf(outputs_), DoublesToCheck()));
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

  bool HasSymbolicBatch() const {
    return std::ranges::any_of(
        shapes_, [](const InputShape& s) { return s.batch_axis != kNoAxis; });
  }
  bool IsState(size_t input) const {
    return std::ranges::count(states_.pairs, input, &StatePair::input) > 0;
  }

  Refs MakeInputs(Program& program, int64_t rows) const {
    Refs inputs;
    for (const DeclaredPort& port : model_.graph.inputs) {
      const InputShape& input = shapes_[inputs.size()];
      Shape shape = input.shape;
      if (input.batch_axis != kNoAxis) shape[input.batch_axis] = rows;
      try {
        inputs.push_back(program.Make({.op = Op::kInput,
                                       .type = *port.type,
                                       .shape = shape,
                                       .numbers = {std::ssize(inputs)}}));
      } catch (const Refusal& refusal) {
        Refuse("input %s: %s", Quote(port.name), refusal.what());
      }
    }
    return inputs;
  }

  void TraceOneRow() {
    for (const Ref input : MakeInputs(p_, 1)) {
      inputs_.push_back({model_.graph.inputs[inputs_.size()].name, input});
    }
    const bool resets =
        options_.hidden_state == "reset" ||
        (options_.hidden_state.empty() && IsBareRecurrentNode(model_));
    if (resets || !TraceWithMemory()) Adopt(TraceOutputs(nullptr));
    if (options_.batch_axis == false) return;
    HasSymbolicBatch() ? NoteMixedRows() : ShrinkFixedBatch();
  }

  ChosenOutputs TraceOutputs(LostMemory* memory) {
    Interceptor intercept;
    if (memory) intercept = std::bind_front(&LostMemory::LowerNode, memory);
    const Refs inputs = TermsOf(inputs_);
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
    outputs_ = std::move(chosen.served);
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
    const std::vector<LostState> lost = memory->Find(TermsOf(outputs_));
    const size_t listed = outputs_.size();
    if (options_.hidden_state == "carry") {
      for (const NamedTerm& input : inputs_) {
        const Ref next = memory->NextValueOf(input.term);
        if (next != nullptr) outputs_.push_back({input.name, next, 0});
      }
    } else if (!lost.empty()) {
      CheckGuessedAxes();  // With a longer sequence, nothing is lost.
    }
    CheckMayCarry(lost, options_);
    for (const LostState& state : lost) AddCarried(state);
    if (outputs_.size() == listed) return !memory->has_stand_ins();
    SetTerms(outputs_, memory->Reconnect(TermsOf(outputs_)));
    return true;
  }

  void AddCarried(const LostState& state) {
    std::string name = absl::StrCat(
        "hidden_state_", inputs_.size() - model_.graph.inputs.size());
    while (std::ranges::count(inputs_, name, &NamedTerm::name) > 0) name += '_';
    inputs_.push_back({name, state.input, 0});
    outputs_.push_back({name, state.next, 0});
    shapes_.push_back({state.input->shape});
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

  // A row's result is by definition what the file gives for a batch of one, so
  // this is only to tell a user who expects otherwise.
  void NoteMixedRows() try {
    Budget budget = budget_;
    Program program(budget);
    constexpr int64_t kRows = 2;
    const Refs inputs = MakeInputs(program, kRows);
    Ints axes;
    for (const InputShape& input : shapes_) axes.push_back(input.batch_axis);
    const ChosenOutputs chosen =
        ChooseOutputs(model_, Trace(model_, inputs, program));
    const Ref obstacle =
        KeepOneRow(program, inputs, axes, kRows, TermsOf(chosen.served))
            .obstacle;
    if (obstacle == nullptr) return;
    // Other obstacles are mostly indexing that cannot be followed.
    const Op op = obstacle->op;
    if (op != Op::kReduce && op != Op::kSoftmax && op != Op::kDense &&
        op != Op::kMatMul && op != Op::kSlice && op != Op::kPad) {
      return;
    }
    Note(
        "In the file, %s works across the rows of a batch. Here each row runs "
        "by itself, as a batch of one.",
        obstacle->origin);
  } catch (const Refusal&) {
    // It does not run on two rows, so it cannot mix them.
  }

  // An export that fixed its batch at several rows.
  void ShrinkFixedBatch() {
    const bool forced = options_.batch_axis.has_value();
    const auto matrix =
        std::ranges::find_if(inputs_, [&](const NamedTerm& input) {
          return input.term->rank() > (forced ? 0 : 1);
        });
    if (matrix == inputs_.end() || (!forced && !options_.dimensions.empty()))
      return;
    const int64_t rows = matrix->term->shape[0];
    if (rows == 1) return;
    std::string cause = "not all inputs have it";
    for (const bool sequence_first : {false, true}) {
      Ints axes;
      for (const NamedTerm& input : inputs_) {
        axes.push_back(FixedBatchAxis(input.term->shape, rows, sequence_first));
      }
      if (Contains(axes, kNoAxis)) break;
      const OneRow one =
          KeepOneRow(p_, TermsOf(inputs_), axes, rows, TermsOf(outputs_));
      if (one.obstacle != nullptr) {
        if (!sequence_first) cause = one.obstacle->origin + " works across it";
        continue;
      }
      SetTerms(inputs_, one.inputs);
      SetTerms(outputs_, one.outputs);
      for (size_t i = 0; i < axes.size(); ++i) shapes_[i].batch_axis = axes[i];
      Note(
          "The file's batch is fixed at %d rows, and it treats each by itself, "
          "so any number is served. If that axis is no batch, set the option "
          "batch-axis=false.",
          rows);
      return;
    }
    if (forced) {
      Refuse("option batch-axis: an axis of %d is not a batch, since %s", rows,
             cause);
    }
  }

  // One step is the only length that a recurrent policy's sequence can have.
  void CheckGuessedAxes() {
    const bool steps = states_.recurrent || cache_;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const std::string& symbol = shapes_[i].guessed;
      if (symbol.empty() || (steps && IsState(i))) continue;
      if (!steps) {
        Refuse(
            "input %s has the axis %s, of no fixed length; give it one with "
            "the option dim=%s=LENGTH, or export with only the batch dynamic",
            Quote(inputs_[i].name), Quote(symbol),
            Printable(symbol.substr(0, 64)));
      }
      Note(
          "Axis %s of input %s is taken to have length 1. The option dim sets "
          "another.",
          Quote(symbol), Quote(inputs_[i].name));
    }
  }

  // With no symbolic axis to go by, [1, 48] is a batch, and [1] is one feature.
  void DecideOnBatchAxis() {
    bool some = false;
    bool all = true;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (IsState(i) || inputs_[i].term->rank() < 2) continue;
      const bool has_one = FixedBatchAxis(inputs_[i].term->shape, 1) != kNoAxis;
      some |= has_one;
      all &= has_one;
    }
    batched_ =
        options_.batch_axis.value_or(HasSymbolicBatch() || (some && all));
    if (!batched_ && !options_.batch_axis) {
      Note(
          "The file's ports have no batch axis, so a row is a port's whole "
          "shape.");
    }
  }

  ExactDoubles DoublesToCheck() {
    if (!model_.has_doubles) return {};
    std::vector<std::pair<Ref, Ref>> states;
    for (const StatePair& pair : states_.pairs) {
      const NamedTerm& input = inputs_[pair.input];
      if (PortType(model_.graph.inputs, input.name, input.term->type) ==
          ElementType::kFloat64) {
        states.emplace_back(input.term, outputs_[pair.output].term);
      }
    }
    return FindExactDoubles(TermsOf(outputs_), states, budget_);
  }

  Shape InputRowShape(size_t i) const {
    const Shape& shape = inputs_[i].term->shape;
    if (!batched_) return shape;
    const int64_t axis = shapes_[i].batch_axis;
    return WithoutAxis(shape,
                       axis != kNoAxis ? axis : FixedBatchAxis(shape, 1));
  }

  Shape OutputRowShape(const NamedTerm& output) const {
    const Shape& shape = output.term->shape;
    if (!batched_) return shape;
    std::set<std::string> symbols;
    for (const InputShape& input : shapes_) symbols.insert(input.batch_symbol);
    symbols.erase("");
    const DeclaredPort& declared = *std::ranges::find(
        model_.graph.outputs, output.name, &DeclaredPort::name);
    return WithoutAxis(shape, OutputBatchAxis(shape, declared, symbols));
  }

  // Such as the dummy that Godot RL Agents exports.
  bool IsIdle(const StatePair& pair) const {
    const Ref input = inputs_[pair.input].term;
    Refs others = TermsOf(outputs_);
    others.erase(others.begin() + static_cast<int64_t>(pair.output));
    return outputs_[pair.output].term == input &&
           std::ranges::count(Reachable(others), input) == 0;
  }

  Tensor FirstValue(size_t input) {
    const NamedTerm& state = inputs_[input];
    const Shape shape = Squeezed(state.term->shape);
    CheckedSize(shape, kMaxStateSize);
    if (auto declared = annotations_.FirstValue(state.name, shape)) {
      return *std::move(declared);
    }
    const auto found = first_values_.find(state.name);
    if (found == first_values_.end()) return Tensor::Filled(shape, 0);
    Ref first = found->second;
    // The file's constant has a row for each of a fixed batch.
    if (state.listed == 0 && shapes_[input].batch_axis != kNoAxis) {
      first = p_.Slice(first, shapes_[input].batch_axis, 0, 1);
    }
    return {shape, p_.Reshape(first, shape)->values->floats};
  }

  void NoteState(const StatePair& pair) {
    const NamedTerm& input = inputs_[pair.input];
    const NamedTerm& output = outputs_[pair.output];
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
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto& [name, term, listed] = inputs_[i];
      names[term] = name;
      layer_builder_.Reserve(name);
      if (IsState(i)) continue;
      layer_builder_.Place(
          term,
          OrRefuse(builder.AddInput(
              name, InputRowShape(i),
              PortType(model_.graph.inputs, name, term->type))),
          RowMajor(term->size()));
    }
    std::vector<NamedTerm> ports = outputs_;
    std::vector<std::pair<ValueId, Ref>> states;
    Refs roots;
    for (const StatePair& pair : states_.pairs) {
      const NamedTerm& input = inputs_[pair.input];
      const NamedTerm& output = outputs_[pair.output];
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
          port.term, RowMajor(port.term->size()), OutputRowShape(port));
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
    size_t text_room = kMaxMetadataBytes;
    size_t attachment_room = kMaxAttachmentBytes;
    size_t kept = 0;
    for (const auto& [key, value] : metadata_) {
      const size_t size =
          key.size() + (IsUtf8(value) ? value.size() : Printable(value).size());
      size_t& room =
          IsAttachmentKey(key) && IsBase64(value) ? attachment_room : text_room;
      if (size <= room && kept < kMaxMetadataEntries &&
          layer_builder_.builder().SetMetadata(key, value).ok()) {
        room -= size;
        ++kept;
      }
    }
    if (kept == metadata_.size()) return;
    Note(
        "%d metadata entries are left out: their keys are not printable names, "
        "or they are beyond the limits of %s and %d entries.",
        metadata_.size() - kept, FormatBytes(kMaxMetadataBytes),
        kMaxMetadataEntries);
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
  std::vector<InputShape> shapes_;
  std::unique_ptr<GrowingCache> cache_;  // Null if the file has none.
  std::vector<NamedTerm> inputs_;
  std::vector<NamedTerm> outputs_;
  States states_;
  Sampling sampling_;
  bool batched_ = false;
  std::map<std::string, Ref> first_values_;  // Of states; zeros if absent.
  std::vector<std::pair<std::string, std::string>> metadata_;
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
