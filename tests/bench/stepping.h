#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "core/plan/backend.h"
#include "tests/support/testing.h"

namespace reflexd {

// Steps as the server does: state comes from slab slots and goes to others, and
// the results are checked to be finite. It borrows the inputs, [rows, ...].
class BenchStepper {
 public:
  BenchStepper(Backend& backend, const Graph& graph,
               absl::Span<const Tensor> inputs, int64_t rows,
               Precision precision = {})
      : executable_(Must(backend.Compile(Must(MakePlan(graph)), {precision}))),
        lane_(Must(executable_->NewLane())),
        rows_(rows),
        slots_(3 * rows, kInitialSlot),
        finite_(rows) {
    for (const Tensor& input : inputs) input_data_.emplace_back(input.values);
    for (const PlannedPort& port : executable_->plan().outputs) {
      output_data_.push_back(outputs_.emplace_back(rows * port.size).data());
    }
    Must(executable_->slab().Allocate({slots_.data(), 2 * finite_.size()}));
    from_ = &slots_[2 * rows];
  }

  void Step() {
    const Slot* to = &slots_[from_ == slots_.data() ? rows_ : 0];
    Must(lane_->Run({rows_, input_data_.data(), output_data_.data(), from_, to,
                     &executable_->plan().normalizers, finite_.data()}));
    from_ = to;
  }

  const std::vector<float>& output(size_t port = 0) const {
    return outputs_[port];
  }

 private:
  std::unique_ptr<Executable> executable_;
  std::unique_ptr<Lane> lane_;
  int64_t rows_;
  std::vector<InputValues> input_data_;
  std::vector<std::vector<float>> outputs_;
  std::vector<float*> output_data_;
  std::vector<Slot> slots_;
  const Slot* from_ = nullptr;
  std::vector<uint8_t> finite_;
};

// Over at least 20 ms.
template <typename Runner>
double MicrosecondsPerStep(Runner& runner) {
  using Clock = std::chrono::steady_clock;
  runner.Step();  // Brings its weights back into the cache.
  const Clock::time_point start = Clock::now();
  for (int steps = 0, more = 1;; more = steps / 4 + 1) {
    for (int i = 0; i < more; ++i) runner.Step();
    steps += more;
    const std::chrono::duration<double, std::micro> time = Clock::now() - start;
    if (time >= std::chrono::milliseconds(20)) return time.count() / steps;
  }
}

}  // namespace reflexd
