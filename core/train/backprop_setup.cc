// How a Backprop is made: its ops, their order and its memory.

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/standardize.h"
#include "core/plan/fusion.h"
#include "core/plan/lower.h"
#include "core/train/backprop.h"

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

}  // namespace

absl::StatusOr<std::unique_ptr<Backprop>> Backprop::Create(
    Backend& backend, Graph graph, const BackpropOptions& options) {
  if (options.capacity < 1) return Invalid("the capacity must be at least 1");
  RETURN_IF_ERROR(CheckFrozenNames(graph, options.frozen));
  std::unique_ptr<Backprop> pass(new Backprop(std::move(graph)));
  RETURN_IF_ERROR(pass->Derive(options));
  ASSIGN_OR_RETURN(pass->engine_, backend.NewEngine());
  RETURN_IF_ERROR(pass->engine_->SetPrecision(options.precision));
  RETURN_IF_ERROR(pass->Allocate(options));
  return pass;
}

void Backprop::Connect(const Objective& objective) {
  resets_ = program_.inputs.back();
  for (const Port& port : graph_.inputs()) {
    inputs_.push_back(
        {port.name, graph_.shape(port.value), program_.inputs[inputs_.size()]});
  }
  for (const Port& port : graph_.outputs()) {
    outputs_.push_back({port.name, graph_.shape(port.value),
                        program_.outputs[outputs_.size()]});
  }
  if (!objective) return;
  ops::Emitter emitter(program_);
  std::vector<ops::Term> outputs;
  for (const Terminal& output : outputs_)
    outputs.push_back(emitter.View(output.buffer, output.shape));
  const ops::Term result =
      objective(outputs, [&](std::string name, const Shape& shape) {
        ops::Term input = emitter.NewBuffer(ops::Buffer::Kind::kInput, shape);
        program_.inputs.push_back(input.buffer);
        inputs_.push_back({std::move(name), shape, input.buffer});
        return input;
      });
  program_.outputs = {result.buffer};
  outputs_ = {{"objective", {}, result.buffer}};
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
  Connect(options.objective);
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
  // A tied tensor is trained once, and not at all if one of its layers is
  // frozen.
  std::set<ops::BufferId> settled;
  for (size_t n = 0; n < graph_.nodes().size(); ++n) {
    if (!learns(graph_.nodes()[n]))
      settled.insert(parameters_[n].begin(), parameters_[n].end());
  }
  for (size_t n = 0; n < graph_.nodes().size(); ++n) {
    const Node& node = graph_.nodes()[n];
    for (size_t p = 0; p < node.parameters.size(); ++p) {
      const Parameter& parameter = node.parameters[p];
      if (!parameter.trained || !settled.insert(parameters_[n][p]).second)
        continue;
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

  observer_ = options.observer;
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
  if (graph_.states().empty()) {
    stages_to_weights_ =
        train::StagesFor({backward_.gradients.begin(), rest}, backward_stages_);
    stages_to_inputs_ = train::StagesFor(
        {input_gradients_.begin(), input_gradients_.end()}, backward_stages_);
  }
  for (const train::Stage& stage : forward_stages_) {
    for (const ops::Op* op : stage.ops) {
      const auto* norm = op->As<ops::BatchNorm>();
      if (norm != nullptr && norm->lines == 1) fewest_rows_ = 2;
      const bool observed = options.observer && op->node != nullptr &&
                            learns(*op->node) &&
                            op->node->layer->type() == Standardize::kType;
      if (observed) observed_.insert(op);
      if ((norm == nullptr && !observed) || !stage.loop) continue;
      return Invalid(
          "layer %s feeds back into itself through a state, so it has no "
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
  const int64_t targets_offset = shared_size;
  if (options.target_weights) shared_size += trained_size_;
  double scratch = 0;
  for (const ops::Op& op : program_.ops) {
    scratch = std::max(scratch, engine_->ScratchBytes(op.primitive, capacity_));
  }
  const double bytes =
      scratch + sizeof(float) * (static_cast<double>(shared_size) +
                                 static_cast<double>(row_size) *
                                     static_cast<double>(capacity_));
  if (bytes > static_cast<double>(options.max_bytes)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%d rows at once need %s, and the limit is %s; use a smaller batch or "
        "window",
        capacity_, FormatBytes(static_cast<int64_t>(std::min(bytes, 9e18))),
        FormatBytes(options.max_bytes)));
  }

  bytes_ = static_cast<int64_t>(bytes);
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
  if (options.target_weights && trained_size_ > 0) {
    targets_ = weights_ + targets_offset;
    RETURN_IF_ERROR(engine_->Copy(weights_, trained_size_, targets_));
  }
  if (normalizers.values.empty()) return absl::OkStatus();
  return engine_->Write(normalizers.values, gradients_ + trained_size_);
}

}  // namespace reflexd
