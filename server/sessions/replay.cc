#include "server/sessions/replay.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "core/plan/port_buffers.h"
#include "server/sessions/mark.h"
#include "server/sessions/step_scan.h"

namespace reflexd {
namespace {

constexpr double kReplaySliceSeconds = 5e-3;
constexpr size_t kRowsReplayedTogether = 64;

absl::Status DamagedLog() {
  return Invalid(
      "the steps that are logged in its state do not lead to that state's "
      "mark; send the state as the client gave it, with the same order of "
      "joints, or reset the session");
}

// Rows of one job whose logs ran on the same weights and statistics.
class ReplayGroup {
 public:
  ReplayGroup(StepJob& job, Version& version)
      : job_(job),
        version_(version),
        plan_(version.plan()),
        offsets_(plan_.inputs.size()) {
    const std::vector<Port>& ports = version.graph().inputs();
    std::vector<size_t> by_name(ports.size());
    std::iota(by_name.begin(), by_name.end(), 0);
    std::ranges::sort(by_name, {}, [&](size_t i) { return ports[i].name; });
    int64_t offset = 0;
    for (const size_t port : by_name) {
      offsets_[port] = offset;
      offset += plan_.inputs[port].size;
    }
  }

  bool Fits(size_t row) const {
    if (rows_.empty()) return true;
    const StateToken& first = token(rows_.front());
    return rows_.size() < kRowsReplayedTogether &&
           seconds_ < kReplaySliceSeconds &&
           job_.claims.rows[row].replays_on == &version_ &&
           token(row).statistics == first.statistics &&
           token(row).normalizers == first.normalizers;
  }

  void Add(size_t row) {
    rows_.push_back(row);
    seconds_ += version_.EstimateSeconds(token(row).log.steps);
  }

  double seconds() const { return seconds_; }

  void Run() {
    // Then those that still have steps to run are always the first.
    std::ranges::stable_sort(rows_, std::greater(),
                             [&](size_t row) { return token(row).log.steps; });
    const absl::Status ordered = order_.Prepare(version_, job_.request.joints);
    std::vector<size_t> good;
    for (const size_t row : rows_) {
      const absl::Status status = ordered.ok() ? CheckLog(token(row)) : ordered;
      status.ok() ? good.push_back(row) : job_.RefuseRow(row, status);
    }
    const absl::Status status = good.empty() ? absl::OkStatus() : Replay(good);
    for (const size_t row : rows_) {
      token(row).log = {};
      if (!status.ok()) job_.RefuseRow(row, status);
    }
  }

 private:
  StateToken& token(size_t row) const { return *job_.scan.rows[row].token; }

  // Copies one port's values of a logged step. It leaves them in `as_sent_`
  // too, in the robot's order of joints.
  void Read(const StateToken& token, int64_t step, size_t port, float* values) {
    const int64_t at = step * plan_.input_size() + offsets_[port];
    as_sent_.resize(plan_.inputs[port].size);
    std::memcpy(as_sent_.data(), token.log.inputs.data() + at * sizeof(float),
                as_sent_.size() * sizeof(float));
    order_.InputToModel(port, as_sent_, values);
  }

  // The marks prove that these are the inputs that ran, in their order. Anyone
  // can compute marks, so the values are checked as a request's would be too.
  absl::Status CheckLog(const StateToken& token) {
    const StateToken::Log& log = token.log;
    if (log.inputs.size() != log.steps * plan_.input_size() * sizeof(float))
      return DamagedLog();
    const std::vector<Port>& ports = version_.graph().inputs();
    std::vector<float> values(plan_.input_size());
    BoundInputs bound;
    bound.integers.set();
    for (size_t port = 0; port < ports.size(); ++port)
      bound.ports.emplace_back(&values[offsets_[port]],
                               plan_.inputs[port].size);
    uint32_t mark = log.first_mark;
    for (int64_t step = 0; step < log.steps; ++step) {
      Fingerprint request = FingerprintOfMark(mark);
      request += job_.scan.joints;
      for (size_t port = 0; port < ports.size(); ++port) {
        Read(token, step, port, values.data() + offsets_[port]);
        request += Fingerprint::OfValues(
            as_sent_, SeedOfInput(ports[port].name, ports.size()));
      }
      if (FindNonFinite(values)) return DamagedLog();
      RETURN_IF_ERROR(bound.CheckValues(version_, 0, 1));
      mark =
          MarkOf({.version = version_,
                  .request = request,
                  .episode_steps = token.episode_steps - log.steps + step + 1,
                  .statistics = token.statistics});
    }
    return mark == log.last_mark ? absl::OkStatus() : DamagedLog();
  }

  // The server may have moved on to other statistics, or never have had these.
  absl::StatusOr<Normalizers> NormalizersOf(const StateToken& token) const {
    if (const RevisionPtr now = version_.revision();
        now->statistics_id == token.statistics)
      return now->normalizers;
    Normalizers normalizers = Normalizers::Of(version_.graph());
    if (token.statistics == version_.uploaded_statistics_id())
      return normalizers;
    std::vector<float>& values = normalizers.values;
    if (token.normalizers.size() != values.size() * sizeof(float)) {
      return absl::FailedPreconditionError(
          "the steps that are logged in its state ran with statistics that are "
          "gone; reset the session");
    }
    token.normalizers.copy(reinterpret_cast<char*>(values.data()),
                           token.normalizers.size());
    if (FindNonFinite(values)) return DamagedLog();
    return normalizers;
  }

  absl::Status Replay(const std::vector<size_t>& rows) {
    ASSIGN_OR_RETURN(const Normalizers normalizers,
                     NormalizersOf(token(rows.front())));
    ASSIGN_OR_RETURN(const LanePool::Lease lane,
                     version_.step_lanes().Acquire());
    Slab& slab = version_.executable().slab();
    const size_t count = rows.size();
    std::vector<Slot> slots(2 * count);  // Steps go from one half to the other.
    RETURN_IF_ERROR(slab.Allocate(absl::MakeSpan(slots)));
    const absl::Cleanup release = [&] { slab.Free(slots); };
    const auto half = [&](int64_t step) { return &slots[step % 2 * count]; };
    for (size_t i = 0; i < count; ++i)
      RETURN_IF_ERROR(slab.Write(half(0)[i], token(rows[i]).state));

    const PortBuffers logged(plan_.inputs, std::ssize(rows));
    const PortBuffers outputs(plan_.outputs, std::ssize(rows));
    std::vector<InputValues> inputs;
    for (const PlannedPort& port : plan_.inputs)
      inputs.emplace_back(logged.ports()[inputs.size()], count * port.size);
    std::vector<uint8_t> finite(count);
    size_t running = count;
    for (int64_t step = 0; running > 0; ++step) {
      for (size_t port = 0; port < plan_.inputs.size(); ++port) {
        for (size_t i = 0; i < running; ++i) {
          Read(token(rows[i]), step, port,
               logged.ports()[port] + i * plan_.inputs[port].size);
        }
      }
      RETURN_IF_ERROR(lane->Run({.rows = static_cast<int64_t>(running),
                                 .inputs = inputs.data(),
                                 .outputs = outputs.ports(),
                                 .from = half(step),
                                 .to = half(step + 1),
                                 .normalizers = &normalizers,
                                 .finite = finite.data()}));
      for (size_t i = 0; i < running; ++i) {
        if (finite[i] == 0) job_.RefuseRow(rows[i], DamagedLog());
      }
      while (running > 0 && token(rows[running - 1]).log.steps == step + 1) {
        --running;
        KeepAction(rows[running], outputs.ports(), running);
        RETURN_IF_ERROR(slab.Read(half(step + 1)[running],
                                  absl::MakeSpan(token(rows[running]).state)));
      }
    }
    return absl::OkStatus();
  }

  // No logged step was clamped, so its output is what the robot was given.
  void KeepAction(size_t row, const float* const* outputs, size_t index) {
    const Guards* guards = job_.claims.rows[row].guards;
    if (guards == nullptr || !guards->bounds_change() ||
        !version_.HasSamePorts(*job_.result.rows[row].version))
      return;
    const size_t size = guards->action_size();
    const float* action = outputs[guards->action_port()] + index * size;
    token(row).action.assign(action, action + size);
    token(row).ports_id = version_.ports_id();
    token(row).action_offset = guards->action_offset();
  }

  StepJob& job_;
  Version& version_;
  const Plan& plan_;
  std::vector<int64_t> offsets_;  // Of each input port in a logged step.
  JointOrder order_;
  std::vector<float> as_sent_;
  std::vector<size_t> rows_;
  double seconds_ = 0;
};

bool NeedsReplay(const StepJob& job, size_t row) {
  return job.claims.rows[row].replays_on != nullptr &&
         job.scan.rows[row].token->log.steps > 0 && job.result.rows[row].runs();
}

}  // namespace

bool ReplaySlice(absl::Span<StepJob* const> jobs) {
  double seconds = 0;
  for (StepJob* job : jobs) {
    if (job->scan.logged_steps == 0) continue;
    for (size_t row = 0; row < job->size() && !job->refused();) {
      if (!NeedsReplay(*job, row)) {
        ++row;
        continue;
      }
      if (seconds >= kReplaySliceSeconds) return false;
      ReplayGroup group(*job, *job->claims.rows[row].replays_on);
      for (; row < job->size(); ++row) {
        if (!NeedsReplay(*job, row)) continue;
        if (!group.Fits(row)) break;
        group.Add(row);
      }
      group.Run();
      seconds += group.seconds();
    }
    job->scan.logged_steps = 0;
  }
  return true;
}

}  // namespace reflexd
