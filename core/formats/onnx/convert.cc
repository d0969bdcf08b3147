#include "core/formats/onnx/convert.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/text.h"
#include "core/formats/onnx/emit.h"
#include "core/formats/onnx/fuse.h"
#include "core/formats/onnx/outputs.h"
#include "core/formats/onnx/ports.h"
#include "core/formats/onnx/rows.h"
#include "core/formats/onnx/states.h"
#include "core/formats/onnx/trace.h"
#include "core/formats/onnx_element_types.h"

namespace reflexd::onnx_import {
namespace {

// GetModel has to fit a client's default limit of 4 MiB.
constexpr size_t kMaxMetadataBytes = size_t{2} << 20;
constexpr size_t kMaxMetadataEntries = 4096;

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
    case Type::kInt64:
      return ElementType::kInt64;
    default:
      return ElementType::kInt32;
  }
}

Refs TermsOf(const std::vector<NamedTerm>& ports) {
  Refs terms;
  for (const NamedTerm& port : ports) terms.push_back(port.term);
  return terms;
}

void SetTerms(std::vector<NamedTerm>& ports, const Refs& terms) {
  for (size_t i = 0; i < ports.size(); ++i) ports[i].term = terms[i];
}

class Conversion {
 public:
  Conversion(const Model& model, OnnxOptions options, Budget& budget)
      : model_(model),
        options_(std::move(options)),
        budget_(budget),
        p_(budget),
        workbench_(p_),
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
    first_carry_ = p_.Cast(outputs[0].term, Type::kFloat);
    if (options_.states.empty() && options_.not_state.empty()) {
      options_.states = {{"carry", model_.graph.outputs[1].name}};
    }
  }

  Checkpoint Run() && {
    TraceOneRow();
    SetTerms(outputs_, Fuse(p_, TermsOf(outputs_)));
    pairs_ = PairStates(inputs_, outputs_, options_);
    CheckGuessedAxes();
    NoteUnpairedStates();
    DecideOnBatchAxis();
    Build();
    AddMetadata();
    if (model_.other_float_widths) {
      Note("The file has floats of another width. All is computed in float32.");
    }
    Checkpoint checkpoint{OrRefuse(std::move(workbench_.builder()).Build())};
    checkpoint.format = Format::kOnnx;
    checkpoint.notices = std::move(notices_);
    return checkpoint;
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
    return std::ranges::count(pairs_, input, &StatePair::input) > 0;
  }

  Refs MakeInputs(Program& program, int64_t rows) const {
    Refs inputs;
    for (const InputShape& input : shapes_) {
      const DeclaredPort& port = model_.graph.inputs[inputs.size()];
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
    ChosenOutputs chosen =
        ChooseOutputs(model_, Trace(model_, TermsOf(inputs_), p_));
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
    if (options_.batch_axis == false) return;
    HasSymbolicBatch() ? NoteMixedRows() : ShrinkFixedBatch();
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
    const Refs recurrent = RecurrentInputs(TermsOf(outputs_));
    const bool steps = std::ranges::any_of(pairs_, [&](const StatePair& pair) {
      return std::ranges::count(recurrent, inputs_[pair.input].term) > 0;
    });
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

  void NoteUnpairedStates() {
    const Refs recurrent = RecurrentInputs(TermsOf(outputs_));
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const NamedTerm& input = inputs_[i];
      if (IsState(i) || std::ranges::count(recurrent, input.term) == 0 ||
          std::ranges::count(options_.not_state, input.name) > 0) {
        continue;
      }
      Note(
          "Input %s starts a recurrent cell, but no output was found to "
          "continue it, so each request has to bring it. The option "
          "state=INPUT=OUTPUT makes it session state.",
          Quote(input.name));
    }
    const auto is_settled = [&](Ref term) {
      if (term->op != Op::kInput) return false;
      const size_t i = term->numbers[0];
      return IsState(i) ||
             std::ranges::count(options_.not_state, inputs_[i].name) > 0;
    };
    if (std::ranges::any_of(
            InterchangeableInputs(TermsOf(outputs_)), [&](const auto& pair) {
              return !is_settled(pair.first) && !is_settled(pair.second);
            })) {
      Note(
          "An LSTM cell's input is as long as its h, so the file does not show "
          "which is which, and each request has to bring both. The option "
          "state=INPUT=OUTPUT makes h session state.");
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
    for (size_t i = 0; i < shapes_.size(); ++i) {
      if (shapes_[i].batch_axis == kNoAxis) continue;
      symbols.insert(
          (*model_.graph.inputs[i].dimensions)[shapes_[i].batch_axis].symbol);
    }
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

  Tensor FirstValue(const NamedTerm& state) {
    const Shape shape = Squeezed(state.term->shape);
    CheckedSize(shape, kMaxStateSize);
    if (first_carry_ == nullptr || state.name != "carry") {
      return Tensor::Filled(shape, 0);
    }
    return {shape, p_.Reshape(first_carry_, shape)->values->floats};
  }

  void Build() {
    GraphBuilder& builder = workbench_.builder();
    std::map<Ref, std::string> names;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const auto& [name, term] = inputs_[i];
      names[term] = name;
      workbench_.Reserve(name);
      if (IsState(i)) continue;
      workbench_.Place(term,
                       OrRefuse(builder.AddInput(
                           name, InputRowShape(i),
                           PortType(model_.graph.inputs, name, term->type))),
                       RowMajor(term->size()));
    }
    std::vector<NamedTerm> ports = outputs_;
    std::vector<std::pair<ValueId, Ref>> states;
    Refs roots;
    for (const StatePair& pair : pairs_) {
      const NamedTerm& input = inputs_[pair.input];
      const NamedTerm& output = outputs_[pair.output];
      // A bare cell's state is also its result.
      if (pairs_.size() < outputs_.size()) ports[pair.output].term = nullptr;
      if (pairs_.size() < outputs_.size() && IsIdle(pair)) {
        Note("Input %s only passes through to output %s, so both are left out.",
             Quote(input.name), Quote(output.name));
        continue;
      }
      const ValueId state =
          OrRefuse(builder.AddState(input.name, FirstValue(input)));
      workbench_.Place(input.term, state, RowMajor(input.term->size()));
      states.emplace_back(state, output.term);
      roots.push_back(output.term);
      Note("Input %s and output %s are session state. They are paired %s.",
           Quote(input.name), Quote(output.name), pair.reason);
    }
    std::erase_if(ports, [](const NamedTerm& port) { return !port.term; });
    for (const NamedTerm& port : ports) roots.push_back(port.term);

    Emit(p_, workbench_, roots, names);
    for (const auto& [state, next] : states) {
      OrRefuse(builder.SetNextState(
          state,
          workbench_.Get(next, RowMajor(next->size()), Squeezed(next->shape))));
    }
    for (const NamedTerm& port : ports) {
      const ValueId value = workbench_.Get(
          port.term, RowMajor(port.term->size()), OutputRowShape(port));
      OrRefuse(builder.AddOutput(
          port.name, value,
          PortType(model_.graph.outputs, port.name, port.term->type)));
    }
  }

  void AddMetadata() {
    metadata_.insert(metadata_.end(), model_.metadata.begin(),
                     model_.metadata.end());
    size_t bytes = 0;
    size_t kept = 0;
    for (const auto& [key, value] : metadata_) {
      const size_t size =
          key.size() + (IsUtf8(value) ? value.size() : Printable(value).size());
      if (bytes + size <= kMaxMetadataBytes && kept < kMaxMetadataEntries &&
          workbench_.builder().SetMetadata(key, value).ok()) {
        bytes += size;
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

  const Model& model_;
  OnnxOptions options_;
  Budget& budget_;
  Program p_;
  Workbench workbench_;
  std::vector<InputShape> shapes_;
  std::vector<NamedTerm> inputs_;
  std::vector<NamedTerm> outputs_;
  std::vector<StatePair> pairs_;
  bool batched_ = false;
  Ref first_carry_ = nullptr;
  std::vector<std::pair<std::string, std::string>> metadata_;
  std::vector<std::string> notices_;
};

}  // namespace

Checkpoint Convert(const Model& model, const std::optional<Model>& start,
                   OnnxOptions options, Budget& budget) {
  Conversion conversion(model, std::move(options), budget);
  if (start) conversion.StartCarryFrom(*start);
  return std::move(conversion).Run();
}

}  // namespace reflexd::onnx_import
