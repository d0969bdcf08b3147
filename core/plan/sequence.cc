#include "core/plan/sequence.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/graph/builder.h"
#include "core/graph/metadata.h"

namespace reflexd {
namespace {

// A batch is small enough that a cancelled run ends soon, and that the slots
// it borrows stay few.
constexpr int64_t kMaxBatchRows = 4096;
constexpr int64_t kMaxBatchWork = int64_t{1} << 30;
constexpr int64_t kMaxBatchState = int64_t{1} << 20;

int64_t RowsPerBatch(const Plan& plan) {
  return std::clamp(std::min(kMaxBatchWork / (plan.work_per_row + 1),
                             kMaxBatchState / (plan.state_size() + 1)),
                    int64_t{1}, kMaxBatchRows);
}

uint64_t KeyAt(const Sequences& sequences, int64_t position) {
  if (!sequences.step_keys.empty()) return sequences.step_keys[position];
  return SequenceStepKey(sequences.noise_key, position % sequences.rows,
                         position / sequences.rows);
}

}  // namespace

uint64_t SequenceStepKey(uint64_t noise_key, int64_t row, int64_t step) {
  return ops::StepKey(noise_key, absl::AlphaNum(row).Piece(), step);
}

absl::Status RunSequences(Executable& executable, Lane& lane,
                          const Sequences& sequences) {
  const Plan& plan = executable.plan();
  // Without state, steps are just more rows.
  const bool stateless = plan.state_size() == 0;
  const int64_t steps = stateless ? 1 : sequences.steps;
  const int64_t rows = sequences.rows * (stateless ? sequences.steps : 1);
  const int64_t block = std::min(rows, RowsPerBatch(plan));

  std::vector<Slot> slots(2 * block);
  RETURN_IF_ERROR(executable.slab().Allocate(absl::MakeSpan(slots)));
  const absl::Cleanup free_slots = [&] { executable.slab().Free(slots); };
  const std::vector<Slot> initial(block, kInitialSlot);
  std::vector<uint8_t> finite(block);
  std::vector<uint64_t> keys(plan.draws ? block : 0);
  std::vector<InputValues> inputs(plan.inputs.size());
  std::vector<float*> outputs(plan.outputs.size());

  for (int64_t first = 0; first < rows; first += block) {
    Batch batch{.rows = std::min(block, rows - first),
                .inputs = inputs.data(),
                .outputs = outputs.data(),
                .from = initial.data(),
                .normalizers = sequences.normalizers,
                .finite = finite.data(),
                .step_keys = keys.data()};
    for (int64_t step = 0; step < steps; ++step) {
      if (sequences.keep_going) RETURN_IF_ERROR(sequences.keep_going());
      const int64_t position = step * rows + first;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const int64_t size = plan.inputs[i].size;
        inputs[i] =
            sequences.inputs[i].subspan(position * size, batch.rows * size);
      }
      for (size_t i = 0; i < outputs.size(); ++i) {
        outputs[i] = sequences.outputs[i] + position * plan.outputs[i].size;
      }
      for (int64_t row = 0; plan.draws && row < batch.rows; ++row) {
        keys[row] = KeyAt(sequences, position + row);
      }
      batch.to = slots.data() + (step % 2) * block;
      RETURN_IF_ERROR(lane.Run(batch));
      batch.from = batch.to;

      const int64_t good =
          std::find(finite.data(), finite.data() + batch.rows, 0) -
          finite.data();
      if (good < batch.rows && StepsThatFillCache(*plan.graph) == step) {
        return absl::OutOfRangeError(absl::StrFormat(
            "the model's cache is full after %d steps; send shorter sequences, "
            "or upload the model again with a greater cache-length",
            step));
      }
      if (good < batch.rows) {
        return absl::OutOfRangeError(absl::StrFormat(
            "the model's result for row %d at step %d is not finite, or it "
            "computed an index or a whole number out of range; check "
            "the scale of the inputs",
            (position + good) % sequences.rows,
            (position + good) / sequences.rows));
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> RunSequences(
    Executable& executable, absl::Span<const Tensor> inputs,
    uint64_t noise_key) {
  const Graph& graph = *executable.plan().graph;
  if (inputs.size() != graph.inputs().size()) {
    return Invalid("the model takes %d inputs but got %d",
                   graph.inputs().size(), inputs.size());
  }
  if (inputs[0].shape.size() < 2) {
    return Invalid("shape %s lacks the step and row axes",
                   ShapeText(inputs[0].shape));
  }
  Sequences sequences{.steps = inputs[0].shape[0],
                      .rows = inputs[0].shape[1],
                      .normalizers = &executable.plan().normalizers,
                      .noise_key = noise_key};
  const auto shape_of = [&](const Port& port) -> absl::StatusOr<Shape> {
    Shape shape = {sequences.steps, sequences.rows};
    for (const int64_t size : graph.shape(port.value)) shape.push_back(size);
    RETURN_IF_ERROR(CheckedElementCount(shape, kMaxValueSize).status());
    return shape;
  };

  std::vector<InputValues> input_data;
  for (const Port& port : graph.inputs()) {
    const Tensor& input = inputs[input_data.size()];
    ASSIGN_OR_RETURN(const Shape shape, shape_of(port));
    if (input.shape != shape ||
        std::ssize(input.values) != ElementCount(shape)) {
      return Invalid("input %s needs shape %s but has %s with %d values",
                     Quote(port.name), ShapeText(shape), ShapeText(input.shape),
                     input.values.size());
    }
    input_data.emplace_back(input.values);
  }
  std::vector<Tensor> outputs;
  std::vector<float*> output_data;
  for (const Port& port : graph.outputs()) {
    ASSIGN_OR_RETURN(Shape shape, shape_of(port));
    outputs.push_back(Tensor::Filled(std::move(shape), 0));
    output_data.push_back(outputs.back().values.data());
  }
  sequences.inputs = input_data;
  sequences.outputs = output_data;
  ASSIGN_OR_RETURN(const std::unique_ptr<Lane> lane, executable.NewLane());
  RETURN_IF_ERROR(RunSequences(executable, *lane, sequences));
  return outputs;
}

}  // namespace reflexd
