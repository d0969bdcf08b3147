#pragma once

// The server below its RPC layer, with a clock that the test moves.

#include <atomic>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "server/sessions/dispatcher.h"
#include "tests/support/graphs.h"
#include "tests/support/testing.h"

namespace reflexd {

class FakeClock final : public Clock {
 public:
  TimePoint Now() const override { return now_; }
  void Advance(Duration time) { now_ = Now() + time; }

 private:
  std::atomic<TimePoint> now_ = TimePoint() + std::chrono::hours(1000);
};

struct Row {
  std::string session;
  std::vector<float> input;
  std::optional<uint64_t> step;  // Of all rows of a request, or of none.
  bool reset = false;
  std::string state;
  uint32_t mark = 0;
};

struct StepOptions {
  uint64_t version = 0;
  bool partial = false;
  TimePoint deadline = kNever;
  uint64_t channel = 1;
  bool sequence = false;  // As on a stream of the Open Inference Protocol.
  absl::string_view owner;
  bool explore = false;
  uint64_t noise_key = 0;
};

// A request that owns its data, and after Wait its result.
class PendingStep {
 public:
  PendingStep(std::vector<Row> rows, const StepOptions& options);

  void Submit(Stepper& stepper) { stepper.Submit(job); }
  void Wait() { answered_->get_future().wait(); }

  const StepResult& result() const { return job.result; }
  const absl::Status& status() const { return result().refusal.status; }
  // The request's refusal, or else the row's.
  const absl::Status& status(size_t row) const;
  std::vector<float> action(size_t row = 0) const;

  StepJob job;

 private:
  std::vector<Row> rows_;
  std::vector<float> values_;
  std::vector<uint64_t> steps_;
  std::vector<uint32_t> marks_;
  std::unique_ptr<bool[]> resets_;
  std::shared_ptr<std::promise<void>> answered_ =
      std::make_shared<std::promise<void>>();
};

// Sends one request, asking for state tokens, and waits for it.
std::unique_ptr<PendingStep> StepOn(Stepper& stepper, std::vector<Row> rows,
                                    const StepOptions& options = {});

// 3 inputs, a GRU and 2 outputs. An input of 3e38 overflows.
Graph TinyPolicy(uint64_t seed = 1);

// The last action of an episode, from whole-sequence evaluation.
std::vector<float> ActionAfter(const Graph& graph,
                               const std::vector<std::vector<float>>& episode);

}  // namespace reflexd
