#include "core/devices/timing.h"

#include <algorithm>
#include <chrono>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "core/devices/sample_inputs.h"
#include "core/plan/input_rows.h"

namespace reflexd {
namespace {

constexpr int64_t kMaxWork = int64_t{1} << 33;
constexpr int64_t kSecondBatchSize = 64;  // When a single row is expected.
constexpr size_t kMaxRuns = 21;
constexpr double kEnoughSeconds = 0.05;

absl::StatusOr<double> MedianSeconds(Executable& executable, Lane& lane,
                                     int64_t rows, const SecondsClock& clock) {
  const Plan& plan = executable.plan();
  InputRows inputs;  // With pixels as bytes, as robots send them.
  inputs.Reset(plan, rows);
  size_t filled = 0;
  for (const Tensor& sample : SampleInputs(plan, {.rows = rows}))
    inputs.Write(filled++, 0, sample.values);
  std::vector<std::vector<float>> outputs;
  std::vector<float*> output_data;
  for (const PlannedPort& port : plan.outputs) {
    output_data.push_back(outputs.emplace_back(rows * port.size).data());
  }
  std::vector<Slot> slots(2 * rows);
  RETURN_IF_ERROR(executable.slab().Allocate(absl::MakeSpan(slots)));
  const absl::Cleanup free_slots = [&] { executable.slab().Free(slots); };
  const std::vector<Slot> initial(rows, kInitialSlot);
  std::vector<uint8_t> finite(rows);
  Batch batch{rows,           inputs.ports().data(), output_data.data(),
              initial.data(), slots.data(),          &plan.normalizers,
              finite.data()};

  // This warms up, and gives each row a state of its own to read.
  RETURN_IF_ERROR(lane.Run(batch));
  batch.from = slots.data();
  batch.to = slots.data() + rows;
  std::vector<double> times;
  for (double total = 0; times.size() < kMaxRuns && total < kEnoughSeconds;
       total += times.back()) {
    const double start = clock();
    RETURN_IF_ERROR(lane.Run(batch));
    times.push_back(clock() - start);
  }
  std::ranges::sort(times);
  return times[(times.size() - 1) / 2];
}

}  // namespace

double SteadySeconds() {
  return std::chrono::duration<double>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

absl::StatusOr<StepCost> MeasureStepCost(Executable& executable,
                                         int64_t expected_batch,
                                         const SecondsClock& clock) {
  const int64_t rows = AffordableRows(
      executable.plan(), expected_batch > 1 ? expected_batch : kSecondBatchSize,
      kMaxWork);
  ASSIGN_OR_RETURN(const std::unique_ptr<Lane> lane, executable.NewLane());
  ASSIGN_OR_RETURN(const double one,
                   MedianSeconds(executable, *lane, 1, clock));
  if (rows == 1) return StepCost{0, one};
  ASSIGN_OR_RETURN(const double many,
                   MedianSeconds(executable, *lane, rows, clock));

  const auto anchor_rows = static_cast<double>(expected_batch > 1 ? rows : 1);
  const double anchor = expected_batch > 1 ? many : one;
  const double per_row = std::clamp(
      (many - one) / static_cast<double>(rows - 1), 0.0, anchor / anchor_rows);
  return StepCost{anchor - per_row * anchor_rows, per_row};
}

}  // namespace reflexd
