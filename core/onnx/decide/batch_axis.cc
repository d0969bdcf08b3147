#include "core/onnx/decide/batch_axis.h"

#include <algorithm>
#include <set>

#include "core/base/text.h"
#include "core/onnx/decide/rows.h"
#include "core/onnx/trace/trace.h"

namespace reflexd::onnx_import {
namespace {

bool HasSymbolicBatch(const TracedPorts& ports) {
  return std::ranges::any_of(ports.shapes, [](const InputShape& s) {
    return s.batch_axis != kNoAxis;
  });
}

// A row's result is by definition what the file gives for a batch of one, so
// this is only to tell a user who expects otherwise.
void NoteMixedRows(const Model& model, const TracedPorts& ports, Budget budget,
                   std::vector<std::string>& notices) try {
  Program program(budget);
  constexpr int64_t kRows = 2;
  const Refs inputs = MakeInputs(model, ports.shapes, kRows, program);
  Ints axes;
  for (const InputShape& input : ports.shapes) axes.push_back(input.batch_axis);
  const ChosenOutputs chosen =
      ChooseOutputs(model, Trace(model, inputs, program));
  const Ref obstacle =
      KeepOneRow(program, inputs, axes, kRows, TermsOf(chosen.served)).obstacle;
  if (obstacle == nullptr) return;
  // Other obstacles are mostly indexing that cannot be followed.
  const Op op = obstacle->op;
  if (op != Op::kReduce && op != Op::kSoftmax && op != Op::kDense &&
      op != Op::kMatMul && op != Op::kSlice && op != Op::kPad) {
    return;
  }
  notices.push_back(absl::StrFormat(
      "In the file, %s works across the rows of a batch. Here each row runs "
      "by itself, as a batch of one.",
      obstacle->origin));
} catch (const Refusal&) {
  // It does not run on two rows, so it cannot mix them.
}

void ShrinkFixedBatch(const OnnxOptions& options, Program& program,
                      TracedPorts& ports, std::vector<std::string>& notices) {
  const bool forced = options.batch_axis.has_value();
  const auto matrix =
      std::ranges::find_if(ports.inputs, [&](const NamedTerm& input) {
        return input.term->rank() > (forced ? 0 : 1);
      });
  if (matrix == ports.inputs.end() || (!forced && !options.dimensions.empty()))
    return;
  const int64_t rows = matrix->term->shape[0];
  if (rows == 1) return;
  std::string cause = "not all inputs have it";
  for (const bool sequence_first : {false, true}) {
    Ints axes;
    for (const NamedTerm& input : ports.inputs) {
      axes.push_back(FixedBatchAxis(input.term->shape, rows, sequence_first));
    }
    if (Contains(axes, kNoAxis)) break;
    const OneRow one = KeepOneRow(program, TermsOf(ports.inputs), axes, rows,
                                  TermsOf(ports.outputs));
    if (one.obstacle != nullptr) {
      if (!sequence_first) cause = one.obstacle->origin + " works across it";
      continue;
    }
    SetTerms(ports.inputs, one.inputs);
    SetTerms(ports.outputs, one.outputs);
    for (size_t i = 0; i < axes.size(); ++i)
      ports.shapes[i].batch_axis = axes[i];
    notices.push_back(absl::StrFormat(
        "The file's batch is fixed at %d rows, and it treats each by itself, "
        "so any number is served. If that axis is no batch, set the option "
        "batch-axis=false.",
        rows));
    return;
  }
  if (forced) {
    Refuse("option batch-axis: an axis of %d is not a batch, since %s", rows,
           cause);
  }
}

}  // namespace

Refs MakeInputs(const Model& model, const std::vector<InputShape>& shapes,
                int64_t rows, Program& program) {
  Refs inputs;
  for (const DeclaredPort& port : model.graph.inputs) {
    const InputShape& input = shapes[inputs.size()];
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

void ReduceToOneRow(const Model& model, const OnnxOptions& options,
                    const Budget& budget, Program& program, TracedPorts& ports,
                    std::vector<std::string>& notices) {
  if (options.batch_axis == false) return;
  HasSymbolicBatch(ports) ? NoteMixedRows(model, ports, budget, notices)
                          : ShrinkFixedBatch(options, program, ports, notices);
}

// With no symbolic axis to go by, [1, 48] is a batch, and [1] is one feature.
bool HasBatchAxis(const TracedPorts& ports, const States& states,
                  const OnnxOptions& options,
                  std::vector<std::string>& notices) {
  bool some = false;
  bool all = true;
  for (size_t i = 0; i < ports.inputs.size(); ++i) {
    if (states.HasInput(i) || ports.inputs[i].term->rank() < 2) continue;
    const bool has_one =
        FixedBatchAxis(ports.inputs[i].term->shape, 1) != kNoAxis;
    some |= has_one;
    all &= has_one;
  }
  const bool batched =
      options.batch_axis.value_or(HasSymbolicBatch(ports) || (some && all));
  if (!batched && !options.batch_axis) {
    notices.emplace_back(
        "The file's ports have no batch axis, so a row is a port's whole "
        "shape.");
  }
  return batched;
}

Shape InputRowShape(const TracedPorts& ports, size_t input) {
  const Shape& shape = ports.inputs[input].term->shape;
  const int64_t axis = ports.shapes[input].batch_axis;
  return WithoutAxis(shape, axis != kNoAxis ? axis : FixedBatchAxis(shape, 1));
}

Shape OutputRowShape(const Model& model, const TracedPorts& ports,
                     const NamedTerm& output) {
  const Shape& shape = output.term->shape;
  std::set<std::string> symbols;
  for (const InputShape& input : ports.shapes)
    symbols.insert(input.batch_symbol);
  symbols.erase("");
  const DeclaredPort& declared =
      *std::ranges::find(model.graph.outputs, output.name, &DeclaredPort::name);
  return WithoutAxis(shape, OutputBatchAxis(shape, declared, symbols));
}

}  // namespace reflexd::onnx_import
