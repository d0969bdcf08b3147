#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/ops/emitter.h"
#include "core/plan/backend.h"
#include "core/train/cell_loops.h"
#include "core/train/gradients.h"
#include "core/train/schedule.h"

namespace reflexd {

// Computes one number for each row from the model's outputs, such as a loss. It
// may ask for further inputs, by name and shape.
using Objective = std::function<ops::Term(
    const std::vector<ops::Term>& outputs,
    const std::function<ops::Term(std::string, Shape)>& new_input)>;

// Sees a window's values before Standardize node number `node` does, and
// returns the means and then the scales to apply to them.
using StatisticsObserver = std::function<absl::StatusOr<std::vector<float>>(
    size_t node, absl::Span<const float> values)>;

struct BackpropOptions {
  // The most steps times rows in a window.
  int64_t capacity = 1;
  // Whether dropout drops, and batch norm uses and records the window's own
  // statistics.
  bool training = false;
  // The names of layers that get no gradient, and behave as they are served.
  std::set<std::string> frozen;
  // Whether to take these gradients too. The second covers the model's initial
  // states and a window's `starts`.
  bool input_gradients = false;
  bool state_gradients = false;
  // Whether to keep a second set of the trained weights, for a target network.
  bool target_weights = false;
  int64_t max_bytes = int64_t{1} << 34;  // On the device.
  Precision precision = Precision::kFp32;
  // If set, its result is the only output, and its inputs follow the model's.
  Objective objective;
  // For the Standardize layers that are not frozen.
  StatisticsObserver observer;
};

// A state that a row goes on from at one step, in place of its own.
struct GivenState {
  int64_t step = 0;
  int64_t row = 0;
  absl::Span<const float> values;  // Each of the model's states in turn.
};

// Some steps of some rows. All of it is time-major.
struct Window {
  // For each input port, [steps, rows, ...].
  absl::Span<const Tensor> inputs;
  // Empty, or [steps, rows]: where not 0, that step starts from the initial
  // state, and no gradient passes to the steps before.
  absl::Span<const float> resets;
  // Empty for the initial states, or for each state [rows, ...].
  absl::Span<const Tensor> starts;
  uint64_t key = 0;  // Dropout depends on nothing else.
  // They take the place of resets, and likewise pass no gradient.
  absl::Span<const GivenState> given_states;
  bool by_targets = false;  // Whether the target weights compute it.
};

// A graph's forward and backward pass over windows, with its own copy of the
// weights on a device. For one thread at a time. It must not outlive the
// backend. The same calls give the same bits.
class Backprop {
 public:
  static absl::StatusOr<std::unique_ptr<Backprop>> Create(
      Backend& backend, Graph graph, const BackpropOptions& options);

  // Returns a tensor [steps, rows, ...] for each output port.
  absl::StatusOr<std::vector<Tensor>> Forward(const Window& window);
  // Takes a gradient for each of those, once, and adds to the parameters'.
  // A model without state can spare itself the weights' or the inputs' part.
  enum class Toward { kAll, kWeights, kInputs };
  absl::Status Backward(absl::Span<const Tensor> output_gradients,
                        Toward toward = Toward::kAll);
  absl::Status ZeroGradients();
  // Moves the target weights this share of the way to the trained ones.
  absl::Status MoveTargets(double share);

  // By "<layer>.<parameter>", and by a state's name for its initial value.
  absl::StatusOr<std::map<std::string, Tensor>> Gradients() const;
  // Those of the last Backward, if the options asked for them.
  absl::StatusOr<std::vector<Tensor>> InputGradients() const;
  absl::StatusOr<std::vector<Tensor>> StartGradients() const;
  // For each state, [rows, ...] after the last window's last step.
  absl::StatusOr<std::vector<Tensor>> FinalStates() const;

  // Replaces a value that Gradients names.
  absl::Status SetWeights(const std::string& name, const Tensor& values);
  // The graph with the present weights and batch-norm statistics.
  absl::StatusOr<Graph> CurrentGraph() const;

  // The reverse, for such a graph from another Backprop of the same model.
  absl::Status SetValues(const Graph& graph);

  // For an optimizer: all that Gradients names, in two blocks of device memory
  // with one layout. `size` is a multiple of kArenaAlignment.
  struct Flat {
    Engine& engine;
    float* weights;
    float* gradients;
    int64_t size;
    float* targets;  // A third block, or null.
  };
  Flat flat() const {
    return {*engine_, weights_, gradients_, trained_size_, targets_};
  }
  int64_t bytes() const { return bytes_; }
  // False if every way from the weights to the outputs is cut, as by an argmax.
  bool has_gradients() const;
  // The fewest steps times rows that a window may have.
  int64_t fewest_rows() const { return fewest_rows_; }

  // For people: where the device has taken a slower way than usual, and why.
  std::string notices() const { return engine_->notices(); }

 private:
  struct Terminal {
    std::string name;
    Shape shape;
    ops::BufferId buffer;
  };

  // A tensor that gets a gradient.
  struct Trained {
    std::string name;
    Shape shape;
    ops::BufferId buffer;
    int64_t offset;  // Among all weights, and among all gradients.
  };

  struct WholeCell {
    train::CellLoop loop;
    std::unique_ptr<Recurrence> recurrence;
    bool ran = false;  // Whether that took the last window.
  };

  explicit Backprop(Graph graph) : graph_(std::move(graph)) {}

  void Connect(const Objective& objective);
  absl::Status Derive(const BackpropOptions& options);
  absl::Status Allocate(const BackpropOptions& options);
  void UseWeights(float* block);
  absl::Status Load(const Window& window);
  absl::Status LoadGivenStates(const Window& window,
                               std::vector<float>& resets);
  absl::Status Run(const std::vector<train::Stage>& stages, bool against_time);
  // For stages in which the host has no part, so that a GPU can record them.
  absl::Status RunAsOne(absl::Span<const train::Stage> stages,
                        bool against_time);
  absl::Status RunStage(const train::Stage& stage, bool against_time);
  // Follows the copy into `count` steps of a carry's `current`, from `step` on.
  absl::Status ApplyGivenStates(const ops::Carry& carry, int64_t step,
                                int64_t count, bool against_time);
  absl::Status RunOp(const ops::Op& op, int64_t step, int64_t steps);
  float* At(ops::BufferId id, int64_t step = 0) const;
  absl::Status Observe(const ops::Op& op);
  absl::Status Put(const char* what, const Terminal& terminal,
                   const Shape& leading, const Tensor& tensor);
  absl::StatusOr<Tensor> Get(const float* data, Shape leading,
                             const Shape& shape) const;

  // In backprop_cells.cc.
  void FindWholeCells(std::vector<ops::BufferId>& kept);
  // The cell that may take this stage's whole sequence at once, or null.
  WholeCell* CellOf(const train::Stage& stage, bool against_time);
  // Whether a cell that ran whole has done this backward stage's work.
  bool IsReplaced(const train::Stage& stage) const;
  absl::Status ForwardWhole(WholeCell& cell);  // Sets `ran`.
  absl::Status BackwardWhole(const WholeCell& cell, const train::Stage& stage);
  absl::Status BackwardCell(const WholeCell& cell);
  absl::Status ZeroSteps(ops::BufferId id);

  const Graph graph_;
  ops::Program program_;
  std::vector<Terminal> inputs_;
  std::vector<Terminal> outputs_;
  ops::BufferId resets_ = 0;
  StatisticsObserver observer_;
  std::set<const ops::Op*> observed_;
  std::vector<std::vector<ops::BufferId>> parameters_;  // For each node.
  std::vector<ops::BufferId> initial_states_;
  train::Backward backward_;
  std::vector<train::Stage> forward_stages_;
  std::vector<train::Stage> backward_stages_;
  std::vector<train::Stage> stages_to_weights_;  // Parts of the backward ones.
  std::vector<train::Stage> stages_to_inputs_;
  std::vector<Trained> trained_;
  std::vector<ops::BufferId> input_gradients_;
  std::vector<ops::BufferId> start_gradients_;
  int64_t capacity_ = 0;
  int64_t fewest_rows_ = 1;
  int64_t trained_size_ = 0;
  int64_t bytes_ = 0;

  std::unique_ptr<Engine> engine_;
  std::vector<WholeCell> whole_cells_;
  std::vector<float*> addresses_;  // For each buffer.
  float* weights_ = nullptr;
  float* gradients_ = nullptr;
  float* targets_ = nullptr;

  // Of the last window.
  int64_t steps_ = 0;
  int64_t rows_ = 0;
  uint64_t key_ = 0;
  bool by_targets_ = false;
  bool resets_midway_ = false;
  std::vector<GivenState> given_states_;  // In the order of their steps.
  enum class Phase { kNothing, kForward, kBackward } phase_ = Phase::kNothing;
  Toward toward_ = Toward::kAll;
  std::vector<ops::Argument> arguments_;
};

}  // namespace reflexd
