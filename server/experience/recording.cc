#include "server/experience/recording.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "server/experience/run_reader.h"
#include "server/experience/state_finder.h"
#include "server/experience/step_stream.h"
#include "server/experience/used_steps.h"

namespace reflexd {
namespace {

// For each session that has any.
using SessionSteps = std::vector<std::vector<LoggedStep>>;

// Returns how many it removed.
int64_t RemoveSteps(SessionSteps& sessions,
                    absl::FunctionRef<bool(const LoggedStep&)> is_unwanted) {
  size_t removed = 0;
  for (std::vector<LoggedStep>& steps : sessions) {
    removed += std::erase_if(steps, is_unwanted);
    GiveWay();
  }
  std::erase_if(sessions, [](const auto& steps) { return steps.empty(); });
  return static_cast<int64_t>(removed);
}

// The time of the earliest of the latest `count` steps.
int64_t StartOfLatestSteps(const SessionSteps& sessions, uint64_t count) {
  std::vector<int64_t> times;
  for (const std::vector<LoggedStep>& steps : sessions) {
    for (const LoggedStep& step : steps) times.push_back(step.time());
  }
  if (times.size() <= count) return 0;
  const auto earliest = times.begin() + static_cast<ptrdiff_t>(count - 1);
  std::ranges::nth_element(times, earliest, std::greater());
  return *earliest;
}

const RecordedPorts& PortsOfLatest(const SessionSteps& sessions) {
  const auto end_time = [](const auto& steps) { return steps.back().time(); };
  return *std::ranges::max_element(sessions, {}, end_time)->back().run->ports;
}

// Whether steps that the robot used between the two are missing.
bool IsAfterGap(const LoggedStep& step, const LoggedStep& before) {
  if (step.Follows(before)) return false;
  const std::optional<uint64_t> earlier = step.earlier_step();
  if (earlier) return *earlier != before.number();
  // A program that starts anew names no earlier step.
  return step.number() > before.number() && step.number() - before.number() > 1;
}

// Turns logged steps into a recording's.
class SessionBuilder {
 public:
  SessionBuilder(StateFinder& finder, Recording& recording)
      : finder_(finder),
        recording_(recording),
        input_size_(RecordedPorts::SizeOf(recording.ports.inputs)),
        output_size_(RecordedPorts::SizeOf(recording.ports.outputs)) {}

  void Add(absl::Span<const LoggedStep> steps) {
    const RunHead& head = steps[0].run->head;
    RecordedSession session{head.owner, head.session};
    session.steps.reserve(steps.size());
    const LoggedStep* before = nullptr;
    for (const LoggedStep& step : steps) {
      const size_t first = session.steps.size();
      if (recording_.ports.state_size > 0 && !step.entry().started &&
          (before == nullptr || !step.Follows(*before))) {
        AddWithState(step, session.steps);
      } else {
        session.steps.push_back(StepOf(step));
      }
      session.steps[first].gap = before != nullptr && IsAfterGap(step, *before);
      before = &step;
      GiveWay();
    }
    recording_.sessions.push_back(std::move(session));
  }

  // How many steps it has added before those that it was given.
  int64_t lead_in_steps() const { return lead_in_steps_; }

 private:
  void AddWithState(const LoggedStep& step, std::vector<RecordedStep>& steps) {
    if (step.index > 0) {
      if (auto state = finder_.StateBefore(step)) {
        steps.push_back(StepOf(step));
        steps.back().state = recording_.values.emplace_back(*std::move(state));
        return;
      }
    }
    // Beginning earlier is the only other way to be exact.
    for (LoggedStep earlier = StateFinder::LastWithKnownState(step);
         earlier.index <= step.index; ++earlier.index) {
      const bool is_lead_in = earlier.index < step.index;
      earlier.report = is_lead_in ? ReportInRun(earlier) : step.report;
      lead_in_steps_ += is_lead_in ? 1 : 0;
      steps.push_back(StepOf(earlier));
      if (earlier.index == 0) steps.back().state = step.run->head.state;
    }
  }

  // The report of a step that is not its run's last came with the next one.
  static const RunEvent* ReportInRun(const LoggedStep& step) {
    const auto& events = step.run->events;
    const auto found = std::ranges::find_if(events, [&](const RunEvent& event) {
      return !event.closes && event.step == step.number();
    });
    return found == events.end() ? nullptr : &*found;
  }

  RecordedStep StepOf(const LoggedStep& logged) const {
    const RunStep& entry = logged.entry();
    RecordedStep step{.time = entry.time,
                      .step = logged.number(),
                      .version = logged.run->head.version,
                      .revision = logged.run->head.revision,
                      .started = entry.started,
                      .clamped = entry.clamped,
                      .explored = logged.run->head.explored,
                      .inputs = {entry.values, input_size_},
                      .outputs = {entry.values + input_size_, output_size_}};
    if (logged.run->head.keyed) step.step_key = entry.step_key;
    const RunEvent* report = logged.report;
    if (report == nullptr) return step;
    step.reported = true;
    step.terminated = report->terminated;
    step.truncated = report->truncated;
    step.reward = report->reward;
    // A robot may have named another version than the one that ran its step.
    const std::vector<RecordedPorts::Port>& outputs = recording_.ports.outputs;
    if (report->executed_port < outputs.size() &&
        std::ssize(report->executed) ==
            ElementCount(outputs[report->executed_port].shape)) {
      step.executed_port = report->executed_port;
      step.executed = report->executed;
    }
    if (report->final_observation.size() == input_size_)
      step.final_observation = report->final_observation;
    return step;
  }

  StateFinder& finder_;
  Recording& recording_;
  const size_t input_size_;
  const size_t output_size_;
  int64_t lead_in_steps_ = 0;
};

void NoteIfAny(Recording& recording, int64_t count,
               const absl::FormatSpec<int64_t>& format) {
  if (count > 0) recording.notices.push_back(absl::StrFormat(format, count));
}

}  // namespace

absl::StatusOr<Recording> Recordings::Read(const std::string& model,
                                           const StepSelection& selection,
                                           MemoryBudget::Share& share) const {
  ASSIGN_OR_RETURN(const auto stepper, dispatcher_.Find(model));
  ASSIGN_OR_RETURN(const auto state, catalog_.Find(model));
  const api::ModelSettings& settings = state->record.settings();
  const bool in_memory = RecordsInMemory(settings);
  const std::string stream =
      StepStream::NameFor(in_memory ? Recorder::kMemory : Recorder::kStore);
  RETURN_IF_ERROR(log_.Barrier(in_memory ? ExperienceLog::Reach::kThisReplica
                                         : ExperienceLog::Reach::kAllReplicas));
  // Which rows are the latest depends on all sessions.
  ASSIGN_OR_RETURN(LoggedSessions logged,
                   ReadRuns(log_, model, stream,
                            in_memory ? StepSelection() : selection, share));
  SessionSteps sessions;
  for (const auto& [key, runs] : logged.runs)
    sessions.push_back(UsedSteps(runs));

  int64_t since = selection.since;
  if (in_memory) {
    since = std::max({since, stepper->recorder().memory_since(),
                      StartOfLatestSteps(sessions, settings.record_rows())});
  }
  const std::set<absl::string_view> ids(selection.sessions.begin(),
                                        selection.sessions.end());
  RemoveSteps(sessions, [&](const LoggedStep& step) {
    return step.time() < since || step.time() >= selection.until ||
           (!ids.empty() && !ids.contains(step.run->head.session));
  });

  Recording recording;
  NoteIfAny(recording, logged.damaged_blocks,
            "The log is damaged in %d places, as by a crash in the middle of a "
            "write. The steps there are missing.");
  NoteIfAny(recording, log_.Dropped(model, stream),
            "Since it started, this server has had to drop %d steps of the "
            "model; the event log_stopped in its log says why.");
  if (sessions.empty()) return recording;

  recording.ports = PortsOfLatest(sessions);
  const auto has_other_ports = [&](const LoggedStep& step) {
    return !step.run->ports->Matches(recording.ports);
  };
  NoteIfAny(recording, RemoveSteps(sessions, has_other_ports),
            "%d steps are left out, since their version has other ports than "
            "the latest step's. Select their time or their sessions to get "
            "them.");
  std::ranges::sort(sessions, {},
                    [](const auto& steps) { return steps[0].time(); });
  StateFinder finder(*state, store_);
  SessionBuilder builder(finder, recording);
  for (const std::vector<LoggedStep>& steps : sessions) builder.Add(steps);
  NoteIfAny(recording, builder.lead_in_steps(),
            "It has %d steps from just before the selection, so that each "
            "session begins at a state that is known exactly.");
  for (auto& [key, runs] : logged.runs) {
    for (LoggedRun& run : runs)
      recording.values.push_back(std::move(run.values));
  }
  return recording;
}

}  // namespace reflexd
