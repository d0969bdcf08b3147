#include "server/sessions/batch_runner.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/graph/metadata.h"
#include "server/sessions/step_guards.h"
#include "server/sessions/token_schedule.h"

namespace reflexd {
namespace {

// A buffer that one large batch grew beyond this is not kept.
constexpr size_t kMaxKeptFloats = size_t{1} << 22;

// Enough that the fixed cost of a batch hardly counts.
int64_t RowsInSlice(const Placement& placement) {
  const double seconds = std::max(5e-3, 8 * placement.seconds_per_batch);
  return static_cast<int64_t>(seconds / (placement.seconds_per_row + 1e-9)) + 1;
}

// Takes the slots that the row needs, and returns the one that it reads.
absl::StatusOr<Slot> TakeSlots(StepJob& job, size_t index) {
  const RowResult& row = job.result.rows[index];
  RowClaim& claim = job.claims.rows[index];
  const auto slab = [&row]() -> Slab& {
    return row.version->executable().slab();
  };
  if (claim.session->version.get() != row.version) {
    SlotPair slots;
    RETURN_IF_ERROR(slab().Allocate(absl::MakeSpan(slots)));
    claim.new_slots = slots;
  }
  if (row.started || !row.version->recurrent()) return kInitialSlot;
  const StateToken* token = job.scan.rows[index].token;
  if (token == nullptr) return claim.session->slots[0];
  RETURN_IF_ERROR(slab().Allocate({&claim.token_slot, 1}));
  return claim.token_slot;
}

void SizeOutputs(StepResult& result) {
  const Plan& plan = result.versions.front()->plan();
  result.outputs.resize(plan.outputs.size());
  for (size_t port = 0; port < plan.outputs.size(); ++port)
    result.outputs[port].resize(result.rows.size() * plan.outputs[port].size);
}

// For a row that failed from the state in `slot`: an error if a full cache is
// the cause.
absl::Status CheckCache(Version& version, Slot slot) {
  const std::optional<int64_t> steps = StepsThatFillCache(version.graph());
  if (!steps) return absl::OkStatus();
  std::vector<float> state(version.plan().state_size());
  RETURN_IF_ERROR(
      version.executable().slab().Read(slot, absl::MakeSpan(state)));
  if (state.back() != static_cast<float>(*steps)) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrFormat(
      "the model's cache is full after %d steps, so the session did not move; "
      "reset it, or upload the model again with a greater cache-length if its "
      "file has positions for more",
      *steps));
}

}  // namespace

bool BatchRunner::RunSlice(absl::Span<StepJob* const> jobs,
                           Histogram& batch_rows) {
  used_ = 0;
  full_ = false;
  for (; next_job_ < jobs.size() && Enlist(*jobs[next_job_]); ++next_job_)
    next_row_ = 0;
  const absl::Span<Group> groups(groups_.data(), used_);
  // All start before any is waited for, so that a GPU can overlap them.
  for (Group& group : groups) {
    group.status = absl::OkStatus();
    if (group.from.empty()) continue;  // Guards have refused its rows.
    batch_rows.Observe(std::ssize(group.from));
    group.status = Start(group);
  }
  for (Group& group : groups) Finish(group);
  if (next_job_ < jobs.size()) return false;
  next_job_ = 0;
  return true;
}

bool BatchRunner::Enlist(StepJob& job) {
  if (job.refused()) return true;
  if (next_row_ == 0) {
    SizeOutputs(job.result);
    job.claims.token_floats = 0;
  }
  for (; next_row_ < std::ssize(job.result.rows) && !job.refused();
       ++next_row_) {
    const RowResult& row = job.result.rows[next_row_];
    if (!row.runs()) continue;
    if (full_) return false;
    const absl::StatusOr<Slot> from = TakeSlots(job, next_row_);
    if (!from.ok()) {
      job.RefuseRow(next_row_, from.status());
      continue;
    }
    Group& group = GroupFor(row.version, job.request.explore);
    if (job.claims.rows[next_row_].guards != nullptr) {
      GuardInputs(job, next_row_, *group.revision);
      if (row.refused()) continue;
    }
    std::vector<RowRange>& ranges = group.ranges;
    if (ranges.empty() || ranges.back().job != &job ||
        ranges.back().first + ranges.back().count != next_row_) {
      ranges.push_back({&job, next_row_, 0});
    }
    ++ranges.back().count;
    group.from.push_back(*from);
    group.to.push_back(job.next_slot(next_row_));
    if (row.version->IsKeyed(group.explores))
      group.keys.push_back(row.step_key);
    if (const Slot slot = job.claims.rows[next_row_].token_slot;
        slot != kInitialSlot) {
      group.given_states.push_back(
          job.scan.rows[next_row_].token->state.data());
      group.given_slots.push_back(slot);
    }
    if (WantsToken(job, next_row_, group.revision->statistics_id)) {
      job.ReserveTokenState(next_row_);
      group.wants_states = true;
    }
    if (--group.room == 0) full_ = true;
  }
  return true;
}

BatchRunner::Group& BatchRunner::GroupFor(Version* version, bool explores) {
  for (size_t i = 0; i < used_; ++i) {
    if (groups_[i].version == version && groups_[i].explores == explores)
      return groups_[i];
  }
  if (used_ == groups_.size()) groups_.emplace_back();
  Group& group = groups_[used_++];
  group.version = version;
  group.explores = explores;
  group.revision = version->revision();
  group.room = RowsInSlice(version->placement());
  group.ranges.clear();
  group.from.clear();
  group.to.clear();
  group.keys.clear();
  group.given_states.clear();
  group.given_slots.clear();
  group.wants_states = false;
  return group;
}

const InputValues* BatchRunner::GatherInputs(Group& group) {
  const Plan& plan = group.version->plan();
  const auto rows_of = [&plan](const RowRange& range, size_t port) {
    const JobClaims& claims = range.job->claims;
    const int64_t size = plan.inputs[port].size;
    return claims.clamped_inputs.Or(claims.inputs.ports)[port].subspan(
        range.first * size, range.count * size);
  };
  if (group.ranges.size() == 1) {
    group.borrowed.resize(plan.inputs.size());
    for (size_t port = 0; port < plan.inputs.size(); ++port)
      group.borrowed[port] = rows_of(group.ranges[0], port);
    return group.borrowed.data();
  }
  group.gathered.Reset(plan, std::ssize(group.from), [&](size_t port) {
    return std::ranges::all_of(group.ranges, [&](const RowRange& range) {
      return rows_of(range, port).are_bytes();
    });
  });
  for (size_t port = 0; port < plan.inputs.size(); ++port) {
    size_t filled = 0;
    for (const RowRange& range : group.ranges) {
      const InputValues values = rows_of(range, port);
      group.gathered.Write(port, filled, values);
      filled += values.size();
    }
  }
  return group.gathered.ports().data();
}

absl::Status BatchRunner::Start(Group& group) {
  const Plan& plan = group.version->plan();
  const int64_t rows = std::ssize(group.from);
  if (std::ssize(group.values) < rows * plan.output_size())
    group.values.resize(rows * plan.output_size());
  group.finite.resize(rows);

  group.outputs.clear();
  float* next = group.values.data();
  for (const PlannedPort& output : plan.outputs) {
    group.outputs.push_back(next);
    next += rows * output.size;
  }

  if (group.wants_states) {
    group.state_copies.resize(rows);
    float** copy = group.state_copies.data();
    for (const auto& [job, first, count] : group.ranges) {
      for (int64_t i = 0; i < count; ++i) *copy++ = job->token_state(first + i);
    }
  }
  if (!group.given_slots.empty()) {
    RETURN_IF_ERROR(group.version->executable().slab().WriteRows(
        group.given_slots, group.given_states));
  }

  Explorer* const explorer =
      group.version->ExplorerFor(*group.revision, group.explores);
  if (explorer != nullptr && explorer->initial_slot() != kInitialSlot)
    std::ranges::replace(group.from, kInitialSlot, explorer->initial_slot());
  LanePool& lanes = explorer != nullptr ? explorer->step_lanes()
                                        : group.version->step_lanes();
  ASSIGN_OR_RETURN(group.lane, lanes.Acquire());
  return group.lane->Start(
      {.rows = rows,
       .inputs = GatherInputs(group),
       .outputs = group.outputs.data(),
       .from = group.from.data(),
       .to = group.to.data(),
       .normalizers = &group.revision->normalizers,
       .finite = group.finite.data(),
       .state_copies = group.wants_states ? group.state_copies.data() : nullptr,
       .step_keys = group.keys.empty() ? nullptr : group.keys.data()});
}

void BatchRunner::Finish(Group& group) {
  if (group.status.ok() && !group.from.empty())
    group.status = group.lane->Finish();
  group.lane.reset();
  const Plan& plan = group.version->plan();
  int64_t at = 0;  // In the batch.
  for (const auto& [job, first, count] : group.ranges) {
    for (size_t port = 0; port < plan.outputs.size() && group.status.ok();
         ++port) {
      const int64_t size = plan.outputs[port].size;
      std::copy_n(group.outputs[port] + at * size, count * size,
                  job->result.outputs[port].data() + first * size);
    }
    for (int64_t row = first; row < first + count; ++row, ++at) {
      if (!group.status.ok()) {
        job->RefuseRow(row, group.status);
        continue;
      }
      if (group.finite[at] == 0) {
        const absl::Status room = CheckCache(*group.version, group.from[at]);
        if (!room.ok()) job->RefuseRow(row, room);
      }
      job->claims.rows[row].finite = group.finite[at] != 0;
      job->claims.rows[row].statistics = group.revision->statistics_id;
      job->result.rows[row].revision = group.revision->number;
      job->result.rows[row].batch_rows = std::ssize(group.from);
    }
  }
  group.revision = nullptr;
  if (group.values.size() > kMaxKeptFloats) group.values = std::vector<float>();
  if (group.gathered.held_bytes() > kMaxKeptFloats * sizeof(float))
    group.gathered = InputRows();
}

}  // namespace reflexd
