#include "server/sessions/recorder.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "core/plan/slab_copies.h"
#include "server/sessions/step_scan.h"

namespace reflexd {
namespace {

using GatheredRun = GatheredSteps::Run;

// What is kept in place of an input's floats, if anything.
struct Packing {
  bool packs() const { return frames != nullptr || as_bytes; }

  const EncodedFrames* frames = nullptr;
  bool as_bytes = false;
};
// For each input port. It is empty if all are kept as floats.
using Packings = absl::InlinedVector<Packing, 8>;

// A reader unpacks a whole run at once, however small its files are.
constexpr size_t kMaxValuesOfPackedRun = 4 << 20;
// Fewer bytes do not repay an entry of their own.
constexpr int64_t kLeastBytesKept = 256;

Packings PackingsOf(const StepJob& job) {
  const std::vector<InputValues>& ports = job.claims.inputs.ports;
  const Plan& plan = job.result.versions.front()->plan();
  Packings packings;
  const auto pack = [&](size_t port, Packing packing) {
    packings.resize(ports.size());
    packings[port] = packing;
  };
  for (size_t port = 0; port < ports.size(); ++port) {
    if (ports[port].are_bytes() && plan.inputs[port].size >= kLeastBytesKept)
      pack(port, {.as_bytes = true});
  }
  for (const InputTensor& input : job.request.inputs) {
    if (input.frames == nullptr) continue;
    // Values that were put in the order of joints no longer match their files.
    const auto port =
        std::ranges::find(ports, input.values.data(), &InputValues::data);
    if (port != ports.end()) pack(port - ports.begin(), {input.frames});
  }
  return packings;
}

Packing PackingOf(const Packings& packings, size_t port) {
  return packings.empty() ? Packing() : packings[port];
}

std::optional<FrameFormat> FormatOf(const Packing& packing) {
  if (packing.frames == nullptr) return std::nullopt;
  return packing.frames->format;
}

bool HasPackings(const Packings& packings, const RecordedPorts& ports) {
  for (size_t port = 0; port < ports.inputs.size(); ++port) {
    const Packing packing = PackingOf(packings, port);
    if (ports.inputs[port].frames != FormatOf(packing) ||
        ports.inputs[port].as_bytes != packing.as_bytes)
      return false;
  }
  return true;
}

uint32_t IndexOfPorts(const Version& version, const Packings& packings,
                      GatheredSteps& gathered) {
  std::vector<RecordedPorts>& all = gathered.ports;
  const int64_t state_size = version.plan().state_size();
  for (uint32_t i = 0; i < all.size(); ++i) {
    if (all[i].id == version.ports_id() && all[i].state_size == state_size &&
        HasPackings(packings, all[i]))
      return i;
  }
  const Graph& graph = version.graph();
  RecordedPorts ports{.id = version.ports_id(), .state_size = state_size};
  for (const Port& port : graph.inputs()) {
    const Packing packing = PackingOf(packings, ports.inputs.size());
    ports.inputs.push_back({port.name, graph.shape(port.value),
                            FormatOf(packing), packing.as_bytes});
  }
  for (const Port& port : graph.outputs())
    ports.outputs.push_back({port.name, graph.shape(port.value)});
  all.push_back(std::move(ports));
  return all.size() - 1;
}

GatheredRun& NewRun(const SessionKey& key, size_t hash,
                    GatheredSteps& gathered) {
  gathered.latest_run[hash] = gathered.runs.size();
  return gathered.runs.emplace_back(
      GatheredRun{{std::string(key.owner), std::string(key.id)}});
}

GatheredRun& LatestRun(const SessionKey& key, size_t hash,
                       GatheredSteps& gathered) {
  const auto found = gathered.latest_run.find(hash);
  return found == gathered.latest_run.end() ? NewRun(key, hash, gathered)
                                            : gathered.runs[found->second];
}

void AddEvent(const SessionKey& key, const RunEvent& event,
              GatheredSteps& gathered) {
  GatheredRun& run = LatestRun(key, absl::HashOf(key.owner, key.id), gathered);
  GatheredSteps::Append(event, run.events, gathered.events);
}

// Adds one job's rows to their sessions' runs.
class RowGatherer {
 public:
  RowGatherer(const StepJob& job, absl::Span<const InputValues> inputs,
              Packings packings, GatheredSteps& gathered)
      : job_(job),
        inputs_(inputs),
        packings_(std::move(packings)),
        gathered_(gathered),
        plan_(job.result.versions.front()->plan()),
        row_size_(plan_.input_size() + plan_.output_size()) {
    if (packings_.empty()) return;
    max_steps_ = std::min(max_steps_, kMaxValuesOfPackedRun / row_size_);
    for (size_t port = 0; port < packings_.size(); ++port) {
      if (packings_[port].packs()) row_size_ -= plan_.inputs[port].size;
    }
  }

  void Add(size_t index, int64_t time) {
    const RowResult& row = job_.result.rows[index];
    const Session& session = *job_.claims.rows[index].session;
    const SessionKey key{session.owner, session.id};
    GatheredRun* run = &LatestRun(key, session.key_hash, gathered_);
    if (run->steps.size > 0 && !Extends(*run, index))
      run = &NewRun(key, session.key_hash, gathered_);
    if (run->steps.size == 0) Begin(*run, index);

    float* const values = gathered_.values.Allocate(row_size_);
    float* next = values;
    const size_t first_file = gathered_.files.size();
    for (size_t port = 0; port < plan_.inputs.size(); ++port) {
      const Packing packing = PackingOf(packings_, port);
      const InputValues input =
          inputs_[port].row(index, plan_.inputs[port].size);
      if (packing.frames != nullptr) {
        AddFiles(*packing.frames, index);
      } else if (packing.as_bytes) {
        AddFile({static_cast<const char*>(input.data()), input.size()});
      } else {
        next = input.CopyTo(next);
      }
    }
    for (size_t port = 0; port < plan_.outputs.size(); ++port) {
      const size_t size = plan_.outputs[port].size;
      next = std::copy_n(&job_.result.outputs[port][index * size], size, next);
    }
    GatheredSteps::Append({time, values, row.mark, row.started, row.clamped,
                           row.step_key, first_file},
                          run->steps, gathered_.steps);
  }

  // Returns how many steps are lost because the device did not give their
  // state.
  int64_t ReadStates() {
    if (awaiting_state_.empty() || states_.Run().ok()) return 0;
    for (const size_t run : awaiting_state_) {
      gathered_.runs[run].steps = {};
      gathered_.runs[run].head.state = {};
    }
    return std::ssize(awaiting_state_);
  }

 private:
  void AddFiles(const EncodedFrames& frames, size_t index) {
    const size_t count = frames.files.size() / job_.size();
    for (size_t i = index * count; i < (index + 1) * count; ++i)
      AddFile(frames.files[i]);
  }

  void AddFile(absl::string_view bytes) {
    gathered_.files.push_back(gathered_.values.CopyBytes(bytes));
  }

  // Whether running `run` again leads to the state that the row ran from.
  bool Extends(const GatheredRun& run, size_t index) const {
    const RowResult& row = job_.result.rows[index];
    const Session& session = *job_.claims.rows[index].session;
    const RunStep& last = gathered_.steps[run.steps.last].entry;
    const uint32_t mark = job_.request.mark(index);
    return run.steps.size < max_steps_ &&
           row.step == run.head.first_step + run.steps.size &&
           row.version->number() == run.head.version &&
           row.revision == run.head.revision &&
           job_.request.explore == run.head.explored &&
           session.version != nullptr && session.last.mark == last.mark &&
           job_.scan.rows[index].token == nullptr &&
           mark == (run.head.marked ? last.mark : 0) &&
           (last.clamped & SetOf(kMaxInputDeviation)) == 0 &&
           HasPackings(packings_, gathered_.ports[run.ports]);
  }

  void Begin(GatheredRun& run, size_t index) {
    const RowResult& row = job_.result.rows[index];
    const Session& session = *job_.claims.rows[index].session;
    const StateToken* token = job_.scan.rows[index].token;
    run.ports = IndexOfPorts(*row.version, packings_, gathered_);
    RunHead& head = run.head;
    head.first_step = row.step;
    head.version = row.version->number();
    head.revision = row.revision;
    head.earlier_mark = job_.request.mark(index);
    head.marked = head.earlier_mark != 0;
    head.from_token = token != nullptr;
    head.explored = job_.request.explore;
    head.keyed = row.version->IsKeyed(head.explored);
    if (token != nullptr) {
      head.earlier_step = token->step;
    } else if (session.version != nullptr &&
               (!head.marked || head.earlier_mark == session.last.mark)) {
      head.earlier_step = session.last.number;
      head.earlier_mark = session.last.mark;
    }

    if (row.started || !row.version->recurrent()) return;
    if (token != nullptr) {
      head.state = gathered_.values.Copy(token->state);
      return;
    }
    // The step is not yet committed, so the state before it is still in place.
    const size_t size = row.version->plan().state_size();
    float* const state = gathered_.values.Allocate(size);
    head.state = {state, size};
    states_.Add(row.version->executable().slab(), session.slots[0], state);
    awaiting_state_.push_back(&run - gathered_.runs.data());
  }

  const StepJob& job_;
  const absl::Span<const InputValues> inputs_;
  const Packings packings_;
  GatheredSteps& gathered_;
  const Plan& plan_;
  size_t row_size_;  // Without what is packed.
  size_t max_steps_ = RunHead::kMaxSteps;
  SlabReads states_;
  std::vector<size_t> awaiting_state_;  // Runs.
};

}  // namespace

void Recorder::Configure(const ModelSnapshot& snapshot) {
  const MutexLock lock(mutex_);
  const bool was_in_memory = on_ && destination_ == kMemory;
  destination_ = snapshot.record ? kStore : kMemory;
  on_ = snapshot.record || snapshot.record_rows > 0;
  if (!was_in_memory) memory_since_ = TakeTimes(1);
}

void Recorder::GatherOnly(uint64_t version) {
  const MutexLock lock(mutex_);
  only_version_ = version;
  on_ = version != 0;
}

GatheredSteps* Recorder::Room() {
  std::unique_ptr<GatheredSteps>& steps = shelves_[destination_].steps;
  if (steps == nullptr) steps = std::move(spare_);
  if (steps == nullptr) steps = std::make_unique<GatheredSteps>();
  return steps->bytes() < kMaxBytes ? steps.get() : nullptr;
}

int64_t Recorder::TakeTimes(size_t count) {
  constexpr int64_t kMicrosecond = 1000;
  constexpr int64_t kSecond = 1'000'000'000;
  const int64_t now = UnixNanos() / kMicrosecond * kMicrosecond;
  // Times follow a clock that has been set far back, and else never go back.
  const int64_t first =
      now < next_time_ - kSecond ? now : std::max(now, next_time_);
  next_time_ = first + static_cast<int64_t>(count);
  return first;
}

void Recorder::Observe(const StepJob& job) {
  if (!on_) return;
  const MutexLock lock(mutex_);
  int64_t& dropped = shelves_[destination_].dropped;
  GatheredSteps* const gathered = Room();
  if (gathered == nullptr) {
    dropped += std::ranges::count_if(job.result.rows, &RowResult::runs);
    return;
  }
  const absl::Span<const InputValues> sent = job.claims.inputs.ports;
  const bool as_sent = only_version_ == 0;
  RowGatherer rows(job, as_sent ? sent : job.claims.clamped_inputs.Or(sent),
                   as_sent ? PackingsOf(job) : Packings(), *gathered);
  int64_t time = TakeTimes(job.size());
  for (size_t i = 0; i < job.size(); ++i) {
    const RowResult& row = job.result.rows[i];
    if (row.runs() && Takes(row.version->number())) rows.Add(i, time++);
  }
  dropped += rows.ReadStates();
}

void Recorder::ObserveOutcomes(absl::Span<const Outcome> outcomes) {
  if (!on_ || outcomes.empty()) return;
  const MutexLock lock(mutex_);
  GatheredSteps* const gathered = Room();
  if (gathered == nullptr) return;
  const int64_t time = TakeTimes(1);
  for (const Outcome& outcome : outcomes) {
    if (!Takes(outcome.version)) continue;
    AddEvent(
        {outcome.owner, outcome.session},
        {.time = time,
         .step = outcome.step,
         .mark = outcome.mark,
         .reward = outcome.reward,
         .terminated = outcome.terminated,
         .truncated = outcome.truncated,
         .executed_port = static_cast<uint32_t>(outcome.executed_port),
         .executed = gathered->values.Copy(outcome.executed),
         .final_observation = gathered->values.Copy(outcome.final_observation)},
        *gathered);
  }
}

void Recorder::ObserveClose(const SessionKey& session, uint32_t mark) {
  if (!on_ || !CheckSessionId(session.id).ok()) return;
  const MutexLock lock(mutex_);
  if (GatheredSteps* const gathered = Room()) {
    AddEvent(session, {.time = TakeTimes(1), .mark = mark, .closes = true},
             *gathered);
  }
}

std::unique_ptr<GatheredSteps> Recorder::Take(Destination destination) {
  std::unique_ptr<GatheredSteps> unused;  // Freed after the lock.
  const MutexLock lock(mutex_);
  std::unique_ptr<GatheredSteps>& steps = shelves_[destination].steps;
  if (steps == nullptr && destination == destination_)
    unused = std::move(spare_);
  return std::move(steps);
}

void Recorder::Return(std::unique_ptr<GatheredSteps> steps) {
  steps->Clear();
  const MutexLock lock(mutex_);
  spare_.swap(steps);
}

int64_t Recorder::BytesFor(Destination destination) const {
  const MutexLock lock(mutex_);
  const GatheredSteps* steps = shelves_[destination].steps.get();
  return steps == nullptr ? 0 : steps->bytes();
}

int64_t Recorder::TakeDropped(Destination destination) {
  const MutexLock lock(mutex_);
  return std::exchange(shelves_[destination].dropped, 0);
}

int64_t Recorder::memory_since() const {
  const MutexLock lock(mutex_);
  return memory_since_;
}

}  // namespace reflexd
