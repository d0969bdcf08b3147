#include "server/sessions/batch_runner.h"

#include <algorithm>
#include <limits>

#include "absl/hash/hash.h"
#include "core/base/status.h"

namespace reflexd {
namespace {

// A buffer that one large batch grew beyond this is not kept.
constexpr size_t kMaxKeptFloats = size_t{1} << 22;

// Takes the slots that the row needs, and returns the one that it reads.
absl::StatusOr<Slot> TakeSlots(StepRow& row) {
  Slab& slab = row.version->executable().slab();
  if (row.session->version.get() != row.version) {
    SlotPair slots;
    RETURN_IF_ERROR(slab.Allocate(absl::MakeSpan(slots)));
    row.new_slots = slots;
  }
  if (row.started || !row.version->recurrent()) return kInitialSlot;
  if (row.token == nullptr) return row.session->slots[0];
  RETURN_IF_ERROR(slab.Allocate({&row.token_slot, 1}));
  RETURN_IF_ERROR(slab.Write(row.token_slot, row.token->state));
  return row.token_slot;
}

}  // namespace

void BatchRunner::Run(absl::Span<StepJob* const> jobs, Histogram& batch_rows) {
  used_ = 0;
  for (StepJob* job : jobs) {
    if (!job->refused()) Enlist(*job);
  }
  const absl::Span<Group> groups(groups_.data(), used_);
  // All start before any is waited for, so that a GPU can overlap them.
  for (Group& group : groups) {
    batch_rows.Observe(std::ssize(group.from));
    group.status = Start(group);
  }
  for (Group& group : groups) Finish(group);
  for (StepJob* job : jobs) {
    if (!job->refused()) CompleteReply(*job);
  }
}

void BatchRunner::Enlist(StepJob& job) {
  const Plan& plan = job.versions.front()->plan();
  job.outputs.resize(plan.outputs.size());
  for (size_t port = 0; port < plan.outputs.size(); ++port) {
    job.outputs[port].resize(job.rows.size() * plan.outputs[port].size);
  }
  for (int64_t i = 0; i < std::ssize(job.rows) && !job.refused(); ++i) {
    StepRow& row = job.rows[i];
    if (!row.runs()) continue;
    const absl::StatusOr<Slot> from = TakeSlots(row);
    if (!from.ok()) {
      job.RefuseRow(i, from.status());
      continue;
    }
    Group& group = GroupFor(row.version);
    std::vector<Stretch>& stretches = group.stretches;
    if (stretches.empty() || stretches.back().job != &job ||
        stretches.back().first + stretches.back().count != i) {
      stretches.push_back({&job, i, 0});
    }
    ++stretches.back().count;
    group.from.push_back(*from);
    group.to.push_back(row.next_slot());
  }
}

BatchRunner::Group& BatchRunner::GroupFor(Version* version) {
  for (size_t i = 0; i < used_; ++i) {
    if (groups_[i].version == version) return groups_[i];
  }
  if (used_ == groups_.size()) groups_.emplace_back();
  Group& group = groups_[used_++];
  group.version = version;
  group.stretches.clear();
  group.from.clear();
  group.to.clear();
  return group;
}

absl::Status BatchRunner::Start(Group& group) {
  const Plan& plan = group.version->plan();
  const int64_t rows = std::ssize(group.from);
  const int64_t row_size = plan.input_size() + plan.output_size();
  if (std::ssize(group.values) < rows * row_size) {
    group.values.resize(rows * row_size);
  }
  group.finite.resize(rows);

  group.ports.clear();
  float* next = group.values.data();
  for (size_t port = 0; port < plan.inputs.size(); ++port) {
    const int64_t size = plan.inputs[port].size;
    group.ports.push_back(next);
    for (const auto& [job, first, count] : group.stretches) {
      next = std::copy_n(job->inputs.ports[port] + first * size, count * size,
                         next);
    }
  }
  for (const PlannedPort& output : plan.outputs) {
    group.ports.push_back(next);
    next += rows * output.size;
  }

  group.revision = group.version->revision();
  ASSIGN_OR_RETURN(group.lane, group.version->step_lanes().Acquire());
  return group.lane->Start({.rows = rows,
                            .inputs = group.ports.data(),
                            .outputs = group.ports.data() + plan.inputs.size(),
                            .from = group.from.data(),
                            .to = group.to.data(),
                            .normalizers = &group.revision->normalizers,
                            .finite = group.finite.data()});
}

void BatchRunner::Finish(Group& group) {
  if (group.status.ok()) group.status = group.lane->Finish();
  group.lane.reset();
  const Plan& plan = group.version->plan();
  int64_t at = 0;  // In the batch.
  for (const auto& [job, first, count] : group.stretches) {
    for (size_t port = 0; port < plan.outputs.size() && group.status.ok();
         ++port) {
      const int64_t size = plan.outputs[port].size;
      std::copy_n(group.ports[plan.inputs.size() + port] + at * size,
                  count * size, job->outputs[port].data() + first * size);
    }
    for (int64_t row = first; row < first + count; ++row, ++at) {
      if (!group.status.ok()) {
        job->RefuseRow(row, group.status);
      } else if (group.finite[at] == 0) {
        job->RefuseRow(
            row, absl::OutOfRangeError(
                     "the model's result is not finite, so the session did not "
                     "move; check the scale of the input, or reset it"));
      } else {
        job->rows[row].revision = group.revision->number;
        job->rows[row].batch_rows = std::ssize(group.from);
      }
    }
  }
  group.revision = nullptr;
  if (group.values.size() > kMaxKeptFloats) group.values = std::vector<float>();
}

void BatchRunner::CompleteReply(StepJob& job) {
  const Plan& plan = job.versions.front()->plan();
  job.states.resize(job.request.return_states ? job.rows.size() : 0);
  for (size_t i = 0; i < job.rows.size(); ++i) {
    const StepRow& row = job.rows[i];
    if (job.request.return_states && !row.refused()) {
      Slab& slab = row.version->executable().slab();
      state_.resize(slab.row_size());
      const absl::Status read =
          state_.empty() ? absl::OkStatus()
                         : slab.Read(row.next_slot(), absl::MakeSpan(state_));
      if (!read.ok()) job.RefuseRow(i, read);
      EncodeStateToken(job.request.sessions[i], row.ruling.step,
                       row.version->number(), row.version->digest(), state_,
                       job.states[i]);
    }
    if (row.runs()) {
      row.version->Observe(
          job.inputs.ports, static_cast<int64_t>(i),
          absl::HashOf(job.request.owner, job.request.sessions[i]),
          row.started);
      continue;
    }

    // A retry gets its stored reply, and a refused row nothing like an action.
    if (row.refused() && job.request.return_states) job.states[i].clear();
    int64_t offset = 0;
    for (size_t port = 0; port < plan.outputs.size(); ++port) {
      const int64_t size = plan.outputs[port].size;
      float* output = job.outputs[port].data() + i * size;
      if (row.refused()) {
        std::fill_n(output, size, std::numeric_limits<float>::quiet_NaN());
      } else {
        std::copy_n(row.session->last.outputs.data() + offset, size, output);
      }
      offset += size;
    }
  }
}

}  // namespace reflexd
