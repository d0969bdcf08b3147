#include "core/train/backprop.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

absl::Status CheckCount(const char* what, size_t given, size_t wanted) {
  if (given == wanted) return absl::OkStatus();
  return Invalid("the model has %d %s but got %d", wanted, what, given);
}

}  // namespace

float* Backprop::At(ops::BufferId id, int64_t step) const {
  const ops::Buffer& buffer = program_.buffers[id];
  return addresses_[id] + (buffer.shared() ? 0 : step * rows_ * buffer.size);
}

absl::Status Backprop::Put(const char* what, const Terminal& terminal,
                           const Shape& leading, const Tensor& tensor) {
  Shape shape = terminal.shape;
  shape.insert(shape.begin(), leading.begin(), leading.end());
  if (tensor.shape != shape ||
      std::ssize(tensor.values) != ElementCount(shape)) {
    return Invalid("%s %s must have shape %s but has %s and %d values", what,
                   Quote(terminal.name), ShapeText(shape),
                   ShapeText(tensor.shape), tensor.values.size());
  }
  return engine_->Write(tensor.values, At(terminal.buffer));
}

absl::StatusOr<Tensor> Backprop::Get(const float* data, Shape leading,
                                     const Shape& shape) const {
  leading.insert(leading.end(), shape.begin(), shape.end());
  Tensor tensor = Tensor::Filled(std::move(leading), 0);
  RETURN_IF_ERROR(engine_->Read(data, absl::MakeSpan(tensor.values)));
  return tensor;
}

void Backprop::UseWeights(float* block) {
  for (const Trained& tensor : trained_)
    addresses_[tensor.buffer] = block + tensor.offset;
}

absl::Status Backprop::Load(const Window& window) {
  RETURN_IF_ERROR(CheckCount("inputs", window.inputs.size(), inputs_.size()));
  const Shape& first = window.inputs[0].shape;
  if (first.size() < 2 || first[0] < 1 || first[1] < 1 ||
      first[0] > capacity_ / first[1]) {
    return Invalid(
        "inputs must be [steps, rows, ...] with steps times rows from 1 to %d, "
        "not %s",
        capacity_, ShapeText(first));
  }
  steps_ = first[0];
  rows_ = first[1];
  key_ = window.key;
  if (steps_ * rows_ < fewest_rows_) {
    return Invalid(
        "batch norm cannot train on one value for each channel; give it more "
        "rows, or freeze it");
  }
  for (size_t i = 0; i < window.inputs.size(); ++i) {
    RETURN_IF_ERROR(
        Put("input", inputs_[i], {steps_, rows_}, window.inputs[i]));
  }
  if (!window.resets.empty() && std::ssize(window.resets) != steps_ * rows_) {
    return Invalid("%d steps of %d rows got %d resets", steps_, rows_,
                   window.resets.size());
  }
  if (!window.starts.empty()) {
    RETURN_IF_ERROR(
        CheckCount("states", window.starts.size(), graph_.states().size()));
  }
  if (graph_.states().empty()) return absl::OkStatus();

  std::vector<float> resets(window.resets.begin(), window.resets.end());
  resets.resize(steps_ * rows_);
  resets_midway_ = std::any_of(resets.begin() + rows_, resets.end(),
                               [](float reset) { return reset != 0; });
  if (window.starts.empty()) std::fill_n(resets.begin(), rows_, 1.0F);
  for (size_t i = 0; i < window.starts.size(); ++i) {
    const Value& state = graph_.values()[graph_.states()[i].current];
    RETURN_IF_ERROR(Put("state",
                        {state.name, state.shape, program_.states[i].current},
                        {rows_}, window.starts[i]));
  }
  RETURN_IF_ERROR(LoadGivenStates(window, resets));
  return engine_->Write(resets, At(resets_));
}

absl::Status Backprop::LoadGivenStates(const Window& window,
                                       std::vector<float>& resets) {
  given_states_.assign(window.given_states.begin(), window.given_states.end());
  std::ranges::stable_sort(given_states_, {}, &GivenState::step);
  for (const auto& [step, row, values] : given_states_) {
    if (step < 0 || step >= steps_ || row < 0 || row >= rows_ ||
        std::ssize(values) != graph_.StateSize()) {
      return Invalid("the state for step %d of row %d does not fit the window",
                     step, row);
    }
    resets[step * rows_ + row] = 0;
    resets_midway_ |= step > 0;
  }
  for (const ops::Carry& state : program_.states)
    RETURN_IF_ERROR(ApplyGivenStates(state, 0, 1, /*against_time=*/false));
  // The rest have to wait until the steps before them have run.
  std::erase_if(given_states_,
                [](const GivenState& given) { return given.step == 0; });
  return absl::OkStatus();
}

absl::Status Backprop::ApplyGivenStates(const ops::Carry& carry, int64_t step,
                                        int64_t count, bool against_time) {
  if (given_states_.empty()) return absl::OkStatus();
  const int64_t size = program_.buffers[carry.current].size;
  int64_t offset = 0;
  for (const ops::Carry& state : program_.states) {
    if (state.current == carry.current) break;
    offset += program_.buffers[state.current].size;
  }
  // Backward, a step holds the gradient that came from the step after it.
  const int64_t lag = against_time ? 1 : 0;
  for (auto given = std::ranges::lower_bound(given_states_, step + lag, {},
                                             &GivenState::step);
       given != given_states_.end() && given->step < step + lag + count;
       ++given) {
    float* const place =
        At(carry.current, given->step - lag) + given->row * size;
    RETURN_IF_ERROR(
        against_time
            ? engine_->Zero(place, size)
            : engine_->Write(
                  absl::MakeConstSpan(given->values).subspan(offset, size),
                  place));
  }
  return absl::OkStatus();
}

absl::Status Backprop::Observe(const ops::Op& op) {
  const ops::Buffer& x = program_.buffers[op.inputs[0]];
  ASSIGN_OR_RETURN(
      const Tensor values,
      Get(At(op.inputs[0]), {x.shared() ? 1 : steps_ * rows_}, {x.size}));
  ASSIGN_OR_RETURN(const std::vector<float> statistics,
                   observer_(op.node - graph_.nodes().data(), values.values));
  return engine_->Write(statistics, At(op.inputs[1]));  // The scales follow.
}

absl::Status Backprop::RunOp(const ops::Op& op, int64_t step, int64_t steps) {
  if (observed_.contains(&op)) RETURN_IF_ERROR(Observe(op));
  arguments_.clear();
  for (const auto* list : {&op.inputs, &op.outputs}) {
    for (const ops::BufferId id : *list) {
      const ops::Buffer& buffer = program_.buffers[id];
      arguments_.push_back({At(id, step), buffer.size, buffer.shared()});
    }
  }
  const absl::Span<const ops::Argument> all = arguments_;
  return engine_->Run(op.primitive, {steps * rows_, all.first(op.inputs.size()),
                                     all.last(op.outputs.size()), key_});
}

absl::Status Backprop::Run(const std::vector<train::Stage>& stages,
                           bool against_time) {
  const absl::Span<const train::Stage> all = stages;
  size_t first = 0;  // Of those that have not yet run.
  for (size_t i = 0; i < all.size(); ++i) {
    const train::Stage& stage = all[i];
    WholeCell* cell = CellOf(stage, against_time);
    const bool observed = std::ranges::any_of(
        stage.ops, [&](const ops::Op* op) { return observed_.contains(op); });
    if (cell == nullptr && !observed) continue;
    RETURN_IF_ERROR(RunAsOne(all.subspan(first, i - first), against_time));
    first = i + 1;
    if (observed) {
      RETURN_IF_ERROR(RunStage(stage, against_time));
    } else if (against_time) {
      RETURN_IF_ERROR(BackwardWhole(*cell, stage));
    } else {
      RETURN_IF_ERROR(ForwardWhole(*cell));
      if (!cell->ran) first = i;
    }
  }
  return RunAsOne(all.subspan(first), against_time);
}

absl::Status Backprop::RunAsOne(absl::Span<const train::Stage> stages,
                                bool against_time) {
  if (stages.empty()) return absl::OkStatus();
  Routine routine{stages.data(),
                  {std::ssize(stages), steps_, rows_, by_targets_ ? 1 : 0}};
  for (const WholeCell& cell : whole_cells_) {
    if (against_time) routine.variant.push_back(cell.ran ? 1 : 0);
  }
  const auto run = [&] {
    for (const train::Stage& stage : stages) {
      if (against_time && IsReplaced(stage)) continue;
      RETURN_IF_ERROR(RunStage(stage, against_time));
    }
    return absl::OkStatus();
  };
  // States that are given midway come from the host, and differ each time.
  return given_states_.empty() ? engine_->Repeat(routine, key_, run) : run();
}

absl::Status Backprop::RunStage(const train::Stage& stage, bool against_time) {
  // Fills in `count` steps of a carry's `current`, from `step` on.
  const auto carry_over = [&](const ops::Carry& carry, int64_t step,
                              int64_t count) {
    if (count == 0) return absl::OkStatus();
    RETURN_IF_ERROR(
        engine_->Copy(At(carry.next, against_time ? step + 1 : step - 1),
                      count * rows_ * program_.buffers[carry.next].size,
                      At(carry.current, step)));
    return ApplyGivenStates(carry, step, count, against_time);
  };
  for (const ops::Carry& carry : stage.carries) {
    if (against_time) {
      RETURN_IF_ERROR(
          engine_->Zero(At(carry.current, steps_ - 1),
                        rows_ * program_.buffers[carry.current].size));
    }
    if (!stage.loop)
      RETURN_IF_ERROR(carry_over(carry, against_time ? 0 : 1, steps_ - 1));
  }
  if (!stage.loop) {
    for (const ops::Op* op : stage.ops) RETURN_IF_ERROR(RunOp(*op, 0, steps_));
    return absl::OkStatus();
  }
  for (int64_t done = 0; done < steps_; ++done) {
    const int64_t step = against_time ? steps_ - 1 - done : done;
    for (const ops::Carry& carry : stage.carries) {
      RETURN_IF_ERROR(carry_over(carry, step, done == 0 ? 0 : 1));
    }
    for (const ops::Op* op : stage.ops) RETURN_IF_ERROR(RunOp(*op, step, 1));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> Backprop::Forward(const Window& window) {
  phase_ = Phase::kNothing;
  RETURN_IF_ERROR(Load(window));
  by_targets_ = window.by_targets;
  if (by_targets_ && targets_ == nullptr)
    return absl::FailedPreconditionError("set target_weights first");
  if (by_targets_) UseWeights(targets_);
  const absl::Status ran = Run(forward_stages_, /*against_time=*/false);
  if (by_targets_) UseWeights(weights_);
  RETURN_IF_ERROR(ran);
  std::vector<Tensor> outputs;
  for (const Terminal& output : outputs_) {
    ASSIGN_OR_RETURN(outputs.emplace_back(),
                     Get(At(output.buffer), {steps_, rows_}, output.shape));
  }
  phase_ = Phase::kForward;
  return outputs;
}

absl::Status Backprop::Backward(absl::Span<const Tensor> output_gradients,
                                Toward toward) {
  if (phase_ != Phase::kForward || by_targets_) {
    return absl::FailedPreconditionError(
        "each Backward needs a Forward before it, by the trained weights");
  }
  if (toward != Toward::kAll && !graph_.states().empty()) {
    return absl::FailedPreconditionError(
        "a model with state takes all of its gradients at once");
  }
  RETURN_IF_ERROR(
      CheckCount("outputs", output_gradients.size(), backward_.seeds.size()));
  for (size_t i = 0; i < output_gradients.size(); ++i) {
    RETURN_IF_ERROR(
        Put("the gradient of",
            {outputs_[i].name, outputs_[i].shape, backward_.seeds[i]},
            {steps_, rows_}, output_gradients[i]));
  }
  phase_ = Phase::kBackward;
  toward_ = toward;
  return Run(toward == Toward::kAll       ? backward_stages_
             : toward == Toward::kWeights ? stages_to_weights_
                                          : stages_to_inputs_,
             /*against_time=*/true);
}

absl::Status Backprop::MoveTargets(double share) {
  if (targets_ == nullptr)
    return absl::FailedPreconditionError("set target_weights first");
  return engine_->Update({.size = trained_size_,
                          .weights = targets_,
                          .gradients = weights_,
                          .kept = static_cast<float>(1 - share),
                          .rate = static_cast<float>(share)});
}

bool Backprop::has_gradients() const {
  const std::set<ops::BufferId> totals(
      backward_.gradients.begin(),
      backward_.gradients.begin() + std::ssize(trained_));
  return std::ranges::any_of(program_.ops, [&](const ops::Op& op) {
    return std::ranges::any_of(
        op.outputs, [&](ops::BufferId id) { return totals.contains(id); });
  });
}

absl::Status Backprop::ZeroGradients() {
  return trained_size_ == 0 ? absl::OkStatus()
                            : engine_->Zero(gradients_, trained_size_);
}

absl::StatusOr<std::map<std::string, Tensor>> Backprop::Gradients() const {
  std::map<std::string, Tensor> gradients;
  for (const Trained& tensor : trained_) {
    ASSIGN_OR_RETURN(gradients[tensor.name],
                     Get(gradients_ + tensor.offset, {}, tensor.shape));
  }
  return gradients;
}

absl::StatusOr<std::vector<Tensor>> Backprop::InputGradients() const {
  if (phase_ != Phase::kBackward || toward_ == Toward::kWeights ||
      input_gradients_.empty()) {
    return absl::FailedPreconditionError(
        "set input_gradients, and run Backward first");
  }
  std::vector<Tensor> gradients;
  for (size_t i = 0; i < input_gradients_.size(); ++i) {
    ASSIGN_OR_RETURN(gradients.emplace_back(),
                     Get(At(input_gradients_[i]), {steps_, rows_},
                         graph_.shape(graph_.inputs()[i].value)));
  }
  return gradients;
}

absl::StatusOr<std::vector<Tensor>> Backprop::StartGradients() const {
  if (phase_ != Phase::kBackward ||
      start_gradients_.size() != graph_.states().size()) {
    return absl::FailedPreconditionError(
        "set state_gradients, and run Backward first");
  }
  std::vector<Tensor> gradients;
  for (size_t i = 0; i < start_gradients_.size(); ++i) {
    ASSIGN_OR_RETURN(gradients.emplace_back(),
                     Get(At(start_gradients_[i]), {rows_},
                         graph_.states()[i].initial->shape));
  }
  return gradients;
}

absl::StatusOr<std::vector<Tensor>> Backprop::FinalStates() const {
  if (phase_ == Phase::kNothing)
    return absl::FailedPreconditionError("run Forward first");
  std::vector<Tensor> states;
  for (size_t i = 0; i < program_.states.size(); ++i) {
    ASSIGN_OR_RETURN(states.emplace_back(),
                     Get(At(program_.states[i].next, steps_ - 1), {rows_},
                         graph_.states()[i].initial->shape));
  }
  return states;
}

absl::Status Backprop::SetWeights(const std::string& name,
                                  const Tensor& values) {
  const auto tensor = std::ranges::find(trained_, name, &Trained::name);
  if (tensor == trained_.end())
    return Invalid("no trained tensor is named %s", Quote(name));
  if (values.shape != tensor->shape ||
      std::ssize(values.values) != ElementCount(values.shape)) {
    return Invalid("%s has shape %s, not %s", Quote(name),
                   ShapeText(tensor->shape), ShapeText(values.shape));
  }
  return engine_->Write(values.values, weights_ + tensor->offset);
}

absl::Status Backprop::SetValues(const Graph& graph) {
  for (size_t n = 0; n < parameters_.size(); ++n) {
    const Node& node = graph.nodes()[n];
    if (node.layer->type() == Standardize::kType) continue;
    for (size_t p = 0; p < parameters_[n].size(); ++p) {
      RETURN_IF_ERROR(engine_->Write(node.parameters[p].tensor->values,
                                     At(parameters_[n][p])));
    }
  }
  for (size_t i = 0; i < initial_states_.size(); ++i) {
    RETURN_IF_ERROR(engine_->Write(graph.states()[i].initial->values,
                                   At(initial_states_[i])));
  }
  const Normalizers normalizers = Normalizers::Of(graph);
  if (normalizers.values.empty()) return absl::OkStatus();
  return engine_->Write(normalizers.values, gradients_ + trained_size_);
}

absl::StatusOr<Graph> Backprop::CurrentGraph() const {
  std::vector<bool> changes(program_.buffers.size());
  for (const Trained& tensor : trained_) changes[tensor.buffer] = true;
  for (const ops::Op& op : program_.ops) {
    for (const ops::BufferId output : op.outputs) changes[output] = true;
  }
  // So that tied layers stay tied.
  std::map<ops::BufferId, std::shared_ptr<const Tensor>> current;
  const auto read = [&](ops::BufferId id,
                        std::shared_ptr<const Tensor>& tensor) -> absl::Status {
    if (!changes[id]) return absl::OkStatus();
    if (!current.contains(id)) {
      ASSIGN_OR_RETURN(Tensor values, Get(At(id), {}, tensor->shape));
      current[id] = std::make_shared<const Tensor>(std::move(values));
    }
    tensor = current[id];
    return absl::OkStatus();
  };
  std::vector<Node> nodes = graph_.nodes();
  for (size_t n = 0; n < nodes.size(); ++n) {
    for (size_t p = 0; p < parameters_[n].size(); ++p) {
      RETURN_IF_ERROR(read(parameters_[n][p], nodes[n].parameters[p].tensor));
    }
  }
  std::vector<State> states = graph_.states();
  for (size_t i = 0; i < states.size(); ++i)
    RETURN_IF_ERROR(read(initial_states_[i], states[i].initial));
  return graph_.WithValues(std::move(nodes), std::move(states));
}

}  // namespace reflexd
