#include "core/train/backprop.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/plan/fusion.h"
#include "core/plan/lower.h"

namespace reflexd {
namespace {

int64_t Aligned(int64_t floats) {
  return (floats + kArenaAlignment - 1) / kArenaAlignment * kArenaAlignment;
}

absl::Status CheckFrozenNames(const Graph& graph, std::set<std::string> names) {
  for (const Node& node : graph.nodes()) names.erase(node.name);
  if (names.empty()) return absl::OkStatus();
  return Invalid("there is no layer %s to freeze", Quote(*names.begin()));
}

absl::Status CheckCount(const char* what, size_t given, size_t wanted) {
  if (given == wanted) return absl::OkStatus();
  return Invalid("the model has %d %s but got %d", wanted, what, given);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backprop>> Backprop::Create(
    Backend& backend, Graph graph, const BackpropOptions& options) {
  if (options.capacity < 1) return Invalid("the capacity must be at least 1");
  RETURN_IF_ERROR(CheckFrozenNames(graph, options.frozen));
  std::unique_ptr<Backprop> pass(new Backprop(std::move(graph)));
  RETURN_IF_ERROR(pass->Derive(options));
  ASSIGN_OR_RETURN(pass->engine_, backend.NewEngine());
  RETURN_IF_ERROR(pass->Allocate(options));
  return pass;
}

absl::Status Backprop::Derive(const BackpropOptions& options) {
  const auto learns = [&](const Node& node) {
    return !options.frozen.contains(node.name);
  };
  ASSIGN_OR_RETURN(Lowered lowered,
                   LowerGraph(graph_, {.differentiable = true,
                                       .training =
                                           [&](const Node& node) {
                                             return options.training &&
                                                    learns(node);
                                           },
                                       .resets = !graph_.states().empty()}));
  program_ = std::move(lowered.program);
  parameters_ = std::move(lowered.parameters);
  initial_states_ = std::move(lowered.initial_states);
  program_.guards.clear();
  DropUnusedOps(program_);
  Fuse(program_, Fusion::kRelu);

  std::vector<ops::BufferId> wanted;
  const auto train = [&](std::string name, const Shape& shape,
                         ops::BufferId id) {
    trained_.push_back({std::move(name), shape, id, trained_size_});
    trained_size_ += Aligned(ElementCount(shape));
    wanted.push_back(id);
  };
  for (size_t n = 0; n < graph_.nodes().size(); ++n) {
    const Node& node = graph_.nodes()[n];
    for (size_t p = 0; learns(node) && p < node.parameters.size(); ++p) {
      const Parameter& parameter = node.parameters[p];
      if (!parameter.trained) continue;
      train(node.name + "." + parameter.name, parameter.tensor->shape,
            parameters_[n][p]);
    }
  }
  const size_t states = options.state_gradients ? graph_.states().size() : 0;
  const size_t inputs = options.input_gradients ? graph_.inputs().size() : 0;
  for (size_t i = 0; i < states; ++i) {
    const Value& state = graph_.values()[graph_.states()[i].current];
    train(state.name, state.shape, initial_states_[i]);
  }
  for (size_t i = 0; i < states; ++i)
    wanted.push_back(program_.states[i].current);
  for (size_t i = 0; i < inputs; ++i) wanted.push_back(program_.inputs[i]);

  const size_t forward_ops = program_.ops.size();
  backward_ = train::AppendBackward(program_, wanted);
  const auto rest = backward_.gradients.begin() + std::ssize(trained_);
  start_gradients_.assign(rest, rest + static_cast<int64_t>(states));
  input_gradients_.assign(rest + static_cast<int64_t>(states),
                          backward_.gradients.end());

  const absl::Span<const ops::Op> all = program_.ops;
  forward_stages_ = train::Schedule(all.first(forward_ops), program_.states);
  backward_stages_ =
      train::Schedule(all.subspan(forward_ops), backward_.carries);
  for (const train::Stage& stage : forward_stages_) {
    for (const ops::Op* op : stage.ops) {
      const auto* norm = op->As<ops::BatchNorm>();
      if (norm != nullptr && norm->lines == 1) fewest_rows_ = 2;
      if (norm == nullptr || !stage.loop) continue;
      return Invalid(
          "batch norm %s feeds back into itself through a state, so it has no "
          "batch to take statistics of; freeze it",
          Quote(op->node->name));
    }
  }
  return absl::OkStatus();
}

absl::Status Backprop::Allocate(const BackpropOptions& options) {
  capacity_ = options.capacity;
  std::vector<ops::BufferId> kept = backward_.gradients;
  for (const auto* list :
       {&program_.inputs, &program_.outputs, &backward_.seeds}) {
    kept.insert(kept.end(), list->begin(), list->end());
  }
  for (const ops::Carry& state : program_.states)
    kept.insert(kept.end(), {state.current, state.next});
  FindWholeCells(kept);
  std::vector<const train::Stage*> stages;
  for (const auto* list : {&forward_stages_, &backward_stages_}) {
    for (const train::Stage& stage : *list) stages.push_back(&stage);
  }
  const int64_t row_size = train::PlaceBuffers(program_, stages, kept);

  // Shared memory holds the weights, their gradients, the normalizers, and then
  // all that is left.
  const Normalizers normalizers = Normalizers::Of(graph_);
  std::vector<int64_t> offsets(program_.buffers.size(), -1);
  for (size_t i = 0; i < trained_.size(); ++i) {
    offsets[trained_[i].buffer] = trained_[i].offset;
    offsets[backward_.gradients[i]] = trained_size_ + trained_[i].offset;
  }
  int64_t shared_size =
      2 * trained_size_ + Aligned(std::ssize(normalizers.values));
  for (size_t id = 0; id < offsets.size(); ++id) {
    const ops::Buffer& buffer = program_.buffers[id];
    if (buffer.kind == ops::Buffer::Kind::kNormalizers) {
      offsets[id] = 2 * trained_size_ + buffer.offset;
    } else if (buffer.shared() && offsets[id] < 0) {
      offsets[id] =
          std::exchange(shared_size, shared_size + Aligned(buffer.size));
    }
  }
  const double bytes = sizeof(float) * (static_cast<double>(shared_size) +
                                        static_cast<double>(row_size) *
                                            static_cast<double>(capacity_));
  if (bytes > static_cast<double>(options.max_bytes)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%d rows at once need %s, and the limit is %s; use a smaller batch or "
        "window",
        capacity_, FormatBytes(static_cast<int64_t>(std::min(bytes, 9e18))),
        FormatBytes(options.max_bytes)));
  }

  ASSIGN_OR_RETURN(weights_, engine_->Allocate(shared_size + 1));
  ASSIGN_OR_RETURN(float* arena, engine_->Allocate(row_size * capacity_));
  gradients_ = weights_ + trained_size_;
  for (size_t id = 0; id < offsets.size(); ++id) {
    const ops::Buffer& buffer = program_.buffers[id];
    addresses_.push_back(buffer.shared() ? weights_ + offsets[id]
                                         : arena + buffer.offset * capacity_);
    if (buffer.data == nullptr) continue;
    RETURN_IF_ERROR(engine_->Write(buffer.data->values, addresses_.back()));
  }
  if (normalizers.values.empty()) return absl::OkStatus();
  return engine_->Write(normalizers.values, gradients_ + trained_size_);
}

float* Backprop::At(ops::BufferId id, int64_t step) const {
  const ops::Buffer& buffer = program_.buffers[id];
  return addresses_[id] + (buffer.shared() ? 0 : step * rows_ * buffer.size);
}

absl::Status Backprop::Put(const char* what, const std::string& name,
                           ValueId value, const Shape& leading,
                           const Tensor& tensor, ops::BufferId id) {
  Shape shape = graph_.shape(value);
  shape.insert(shape.begin(), leading.begin(), leading.end());
  if (tensor.shape != shape ||
      std::ssize(tensor.values) != ElementCount(shape)) {
    return Invalid("%s %s must have shape %s but has %s and %d values", what,
                   Quote(name), ShapeText(shape), ShapeText(tensor.shape),
                   tensor.values.size());
  }
  return engine_->Write(tensor.values, At(id));
}

absl::StatusOr<Tensor> Backprop::Get(const float* data, Shape leading,
                                     const Shape& shape) const {
  leading.insert(leading.end(), shape.begin(), shape.end());
  Tensor tensor = Tensor::Filled(std::move(leading), 0);
  RETURN_IF_ERROR(engine_->Read(data, absl::MakeSpan(tensor.values)));
  return tensor;
}

absl::Status Backprop::Load(const Window& window) {
  RETURN_IF_ERROR(
      CheckCount("inputs", window.inputs.size(), graph_.inputs().size()));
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
    const Port& port = graph_.inputs()[i];
    RETURN_IF_ERROR(Put("input", port.name, port.value, {steps_, rows_},
                        window.inputs[i], program_.inputs[i]));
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
    const ValueId state = graph_.states()[i].current;
    RETURN_IF_ERROR(Put("state", graph_.values()[state].name, state, {rows_},
                        window.starts[i], program_.states[i].current));
  }
  return engine_->Write(resets, At(program_.inputs.back()));
}

absl::Status Backprop::RunOp(const ops::Op& op, int64_t step, int64_t steps) {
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
  // Fills in `count` steps of a carry's `current`, from `step` on.
  const auto carry_over = [&](const ops::Carry& carry, int64_t step,
                              int64_t count) {
    if (count == 0) return absl::OkStatus();
    return engine_->Copy(At(carry.next, against_time ? step + 1 : step - 1),
                         count * rows_ * program_.buffers[carry.next].size,
                         At(carry.current, step));
  };
  for (const train::Stage& stage : stages) {
    ASSIGN_OR_RETURN(const bool whole,
                     against_time ? BackwardWhole(stage) : ForwardWhole(stage));
    if (whole) continue;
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
      for (const ops::Op* op : stage.ops)
        RETURN_IF_ERROR(RunOp(*op, 0, steps_));
      continue;
    }
    for (int64_t done = 0; done < steps_; ++done) {
      const int64_t step = against_time ? steps_ - 1 - done : done;
      for (const ops::Carry& carry : stage.carries) {
        RETURN_IF_ERROR(carry_over(carry, step, done == 0 ? 0 : 1));
      }
      for (const ops::Op* op : stage.ops) RETURN_IF_ERROR(RunOp(*op, step, 1));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> Backprop::Forward(const Window& window) {
  phase_ = Phase::kNothing;
  RETURN_IF_ERROR(Load(window));
  RETURN_IF_ERROR(Run(forward_stages_, /*against_time=*/false));
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    ASSIGN_OR_RETURN(outputs.emplace_back(),
                     Get(At(program_.outputs[i]), {steps_, rows_},
                         graph_.shape(graph_.outputs()[i].value)));
  }
  phase_ = Phase::kForward;
  return outputs;
}

absl::Status Backprop::Backward(absl::Span<const Tensor> output_gradients) {
  if (phase_ != Phase::kForward) {
    return absl::FailedPreconditionError(
        "each Backward needs a Forward before it");
  }
  RETURN_IF_ERROR(
      CheckCount("outputs", output_gradients.size(), backward_.seeds.size()));
  for (size_t i = 0; i < output_gradients.size(); ++i) {
    const Port& port = graph_.outputs()[i];
    RETURN_IF_ERROR(Put("the gradient of", port.name, port.value,
                        {steps_, rows_}, output_gradients[i],
                        backward_.seeds[i]));
  }
  phase_ = Phase::kBackward;
  return Run(backward_stages_, /*against_time=*/true);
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
  if (phase_ != Phase::kBackward || input_gradients_.empty()) {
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

absl::StatusOr<Graph> Backprop::CurrentGraph() const {
  std::vector<bool> changes(program_.buffers.size());
  for (const Trained& tensor : trained_) changes[tensor.buffer] = true;
  for (const ops::Op& op : program_.ops) {
    for (const ops::BufferId output : op.outputs) changes[output] = true;
  }
  const auto read = [&](ops::BufferId id,
                        std::shared_ptr<const Tensor>& tensor) -> absl::Status {
    if (!changes[id]) return absl::OkStatus();
    ASSIGN_OR_RETURN(Tensor values, Get(At(id), {}, tensor->shape));
    tensor = std::make_shared<const Tensor>(std::move(values));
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
