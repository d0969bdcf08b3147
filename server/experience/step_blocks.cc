#include "server/experience/step_blocks.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "reflex/stored/experience.pb.h"
#include "server/experience/logged_frames.h"
#include "server/sessions/fingerprint.h"

namespace reflexd {
namespace {

using ::reflex::stored::StepBlock;

// Only blocks with files have the second, so older servers read the others.
constexpr uint32_t kPlainFormat = 1;
constexpr uint32_t kFormatWithFrames = 2;
// Larger blocks compress more cheaply, but a query for one robot has to read
// its neighbours too.
constexpr size_t kBlockFloats = 32 << 10;
constexpr int kBlockEntries = 8 << 10;
// So that the compressor gives way often, even within a block of large images.
constexpr size_t kLongestPart = 64 << 10;
constexpr size_t kPlanes = sizeof(float);

enum EventFlag : uint32_t {
  kCloses = 1,
  kTerminated = 2,
  kTruncated = 4,
  kHasValues = 8,
};

// The compiler vectorizes loops of a fixed length over local arrays.
constexpr size_t kLanes = 16;

void XorBits(const float* a, const float* b, size_t size, uint32_t* result) {
  size_t at = 0;
  for (; at + kLanes <= size; at += kLanes) {
    std::array<uint32_t, kLanes> x;
    std::array<uint32_t, kLanes> y;
    std::memcpy(x.data(), a + at, sizeof(x));
    std::memcpy(y.data(), b + at, sizeof(y));
    for (size_t i = 0; i < kLanes; ++i) x[i] ^= y[i];
    std::memcpy(result + at, x.data(), sizeof(x));
  }
  for (; at < size; ++at)
    result[at] =
        std::bit_cast<uint32_t>(a[at]) ^ std::bit_cast<uint32_t>(b[at]);
}

void SplitIntoPlanes(absl::Span<const uint32_t> words, char* planes) {
  const size_t size = words.size();
  size_t at = 0;
  for (; at + kLanes <= size; at += kLanes) {
    std::array<char, kLanes * kPlanes> bytes;
    std::array<std::array<char, kLanes>, kPlanes> split;
    std::memcpy(bytes.data(), &words[at], sizeof(bytes));
    for (size_t i = 0; i < kLanes; ++i) {
      split[0][i] = bytes[kPlanes * i];
      split[1][i] = bytes[kPlanes * i + 1];
      split[2][i] = bytes[kPlanes * i + 2];
      split[3][i] = bytes[kPlanes * i + 3];
    }
    for (size_t plane = 0; plane < kPlanes; ++plane)
      std::memcpy(planes + plane * size + at, split[plane].data(), kLanes);
    if (at % kBlockFloats == 0) GiveWay();
  }
  for (; at < size; ++at) {
    for (size_t plane = 0; plane < kPlanes; ++plane)
      planes[plane * size + at] = static_cast<char>(words[at] >> 8 * plane);
  }
}

class BlockEncoder {
 public:
  explicit BlockEncoder(const GatheredSteps& gathered) : gathered_(gathered) {}

  bool empty() const { return message_.runs().empty(); }
  bool Fits(const GatheredSteps::Run& run) const {
    return run.ports == ports_ && used_ + pixels_ < kBlockFloats &&
           message_.runs_size() + message_.step_marks_size() +
                   message_.event_marks_size() <
               kBlockEntries;
  }

  void Add(const GatheredSteps::Run& run) {
    if (empty()) Begin(run.ports);
    AddHead(run);
    block_.summary.keys.push_back(BlockKeyOf(run.head.session));
    block_.summary.records += run.steps.size;
    AddValues(run.head.state);
    const RunStep* before = nullptr;
    for (uint32_t i = run.steps.first; i != GatheredSteps::kNone;
         i = gathered_.steps[i].next) {
      const RunStep& step = gathered_.steps[i].entry;
      message_.add_step_times(TimeSince(step_time_, step.time));
      message_.add_step_marks(step.mark);
      message_.add_step_flags(2 * step.clamped + (step.started ? 1 : 0));
      if (run.head.keyed) message_.add_step_keys(step.step_key);
      const size_t size = sizes_.stored_values;
      before == nullptr
          ? AddValues({step.values, size})
          : XorBits(step.values, before->values, size, Extend(size));
      if (sizes_.files > 0) AddFiles(step, before);
      before = &step;
    }
    for (uint32_t i = run.events.first; i != GatheredSteps::kNone;
         i = gathered_.events[i].next) {
      AddEvent(gathered_.events[i].entry);
    }
    GiveWay();
  }

  // The result is valid until the next run is added.
  const LogBlock& Finish() {
    std::vector<uint32_t>& keys = block_.summary.keys;
    std::ranges::sort(keys);
    keys.erase(std::unique(keys.begin(), keys.end()), keys.end());

    const auto size = static_cast<uint32_t>(message_.ByteSizeLong());
    const size_t start = sizeof(size) + size;
    std::string& bytes = block_.bytes;
    bytes.resize(start + kPlanes * used_);
    std::memcpy(bytes.data(), &size, sizeof(size));
    message_.SerializeWithCachedSizesToArray(
        reinterpret_cast<uint8_t*>(bytes.data() + sizeof(size)));
    SplitIntoPlanes({words_.data(), used_}, bytes.data() + start);
    block_.breaks.clear();
    // A part of its own costs a header and a table, which few bytes do not
    // repay.
    constexpr size_t kShortestPart = 256;
    for (size_t at = kLongestPart; pixels_ > 0 && at < start;
         at += kLongestPart)
      block_.breaks.push_back(at);
    for (size_t plane = 0; plane < kPlanes && used_ >= kShortestPart; ++plane) {
      for (size_t at = 0; at < used_; at += kLongestPart)
        block_.breaks.push_back(start + plane * used_ + at);
    }
    message_.Clear();
    return block_;
  }

 private:
  void Begin(uint32_t ports) {
    ports_ = ports;
    used_ = 0;
    pixels_ = 0;
    step_time_ = 0;
    event_time_ = 0;
    event_step_ = 0;
    block_.summary = {.format = kPlainFormat,
                      .first_time = std::numeric_limits<int64_t>::max()};
    if (ports == GatheredSteps::kNone) return;
    const RecordedPorts& all = gathered_.ports[ports];
    sizes_ = StepSizes::Of(all);
    if (sizes_.files > 0) block_.summary.format = kFormatWithFrames;
    message_.set_ports_id(all.id);
    message_.set_state_size(all.state_size);
    const auto describe = [](const RecordedPorts::Port& port,
                             StepBlock::Port* stored) {
      stored->set_name(port.name);
      stored->mutable_shape()->Add(port.shape.begin(), port.shape.end());
      stored->set_as_bytes(port.as_bytes);
      if (port.frames)
        WriteFrameFormat(*port.frames, *stored->mutable_frames());
    };
    for (const auto& port : all.inputs) describe(port, message_.add_inputs());
    for (const auto& port : all.outputs) describe(port, message_.add_outputs());
  }

  void AddHead(const GatheredSteps::Run& run) {
    const RunHead& head = run.head;
    StepBlock::Run& stored = *message_.add_runs();
    stored.set_owner(head.owner);
    stored.set_session(head.session);
    stored.set_steps(run.steps.size);
    stored.set_events(run.events.size);
    stored.set_first_step(head.first_step);
    stored.set_version(head.version);
    stored.set_revision(head.revision);
    stored.set_earlier_mark(head.earlier_mark);
    if (head.earlier_step) stored.set_earlier_step(*head.earlier_step);
    stored.set_marked(head.marked);
    stored.set_from_token(head.from_token);
    stored.set_explored(head.explored);
    stored.set_keyed(head.keyed);
    stored.set_has_state(!head.state.empty());
  }

  void AddFiles(const RunStep& step, const RunStep* before) {
    const auto files_of = [&](const RunStep* each) {
      return each == nullptr
                 ? absl::Span<const absl::string_view>()
                 : absl::MakeConstSpan(&gathered_.files[each->first_file],
                                       sizes_.files);
    };
    AddFilesOfStep(gathered_.ports[ports_], files_of(&step), files_of(before),
                   message_);
    pixels_ += sizes_.values - sizes_.stored_values;
  }

  void AddEvent(const RunEvent& event) {
    const bool has_values =
        !event.executed.empty() || !event.final_observation.empty();
    const auto flag_if = [](bool set, uint32_t flag) { return set ? flag : 0; };
    message_.add_event_times(TimeSince(event_time_, event.time));
    message_.add_event_steps(static_cast<int64_t>(
        event.step - std::exchange(event_step_, event.step)));
    message_.add_event_marks(event.mark);
    message_.add_event_rewards(event.reward);
    message_.add_event_flags(flag_if(event.closes, kCloses) |
                             flag_if(event.terminated, kTerminated) |
                             flag_if(event.truncated, kTruncated) |
                             flag_if(has_values, kHasValues));
    if (!has_values) return;
    message_.add_executed_ports(event.executed_port);
    message_.add_executed_sizes(event.executed.size());
    message_.add_final_sizes(event.final_observation.size());
    AddValues(event.executed);
    AddValues(event.final_observation);
  }

  int64_t TimeSince(int64_t& last, int64_t time) {
    BlockSummary& summary = block_.summary;
    summary.first_time = std::min(summary.first_time, time);
    summary.last_time = std::max(summary.last_time, time);
    return time - std::exchange(last, time);
  }

  void AddValues(absl::Span<const float> values) {
    if (values.empty()) return;
    std::memcpy(Extend(values.size()), values.data(),
                values.size() * sizeof(float));
  }

  uint32_t* Extend(size_t size) {
    if (words_.size() < used_ + size) words_.resize(2 * used_ + size);
    return words_.data() + std::exchange(used_, used_ + size);
  }

  const GatheredSteps& gathered_;
  StepBlock message_;
  LogBlock block_;
  std::vector<uint32_t> words_;  // The first `used_` are this block's values.
  size_t used_ = 0;
  size_t pixels_ = 0;  // The values that its files stand for.
  uint32_t ports_ = GatheredSteps::kNone;
  StepSizes sizes_;
  // The last entries of their columns.
  int64_t step_time_ = 0;
  int64_t event_time_ = 0;
  uint64_t event_step_ = 0;
};

absl::Status SenselessBlock() {
  return absl::DataLossError("a block of steps is damaged");
}

class BlockDecoder {
 public:
  absl::Status Open(absl::string_view bytes) {
    uint32_t size = 0;
    if (bytes.size() < sizeof(size)) return SenselessBlock();
    bytes.remove_prefix(
        bytes.copy(reinterpret_cast<char*>(&size), sizeof(size)));
    if (size > bytes.size() ||
        !message_.ParseFromArray(bytes.data(), static_cast<int>(size)))
      return SenselessBlock();
    planes_ = bytes.substr(size);
    RETURN_IF_ERROR(ReadPorts());
    const StepBlock& m = message_;
    const auto all_equal = [](std::initializer_list<int> sizes) {
      return std::min(sizes) == std::max(sizes);
    };
    const bool is_even =
        all_equal(
            {m.step_times_size(), m.step_marks_size(), m.step_flags_size()}) &&
        all_equal({m.event_times_size(), m.event_steps_size(),
                   m.event_marks_size(), m.event_rewards_size(),
                   m.event_flags_size()}) &&
        all_equal({m.executed_ports_size(), m.executed_sizes_size(),
                   m.final_sizes_size()});
    const size_t steps = m.step_marks_size();
    const bool has_its_files =
        std::cmp_equal(m.files_size(), steps * sizes_.files) &&
        steps * (sizes_.values - sizes_.stored_values) <=
            kMaxBlockBytes / sizeof(float);
    return is_even && has_its_files ? absl::OkStatus() : SenselessBlock();
  }

  const auto& runs() const { return message_.runs(); }

  // Call it for each run in turn. Only one that is wanted gets its values.
  absl::StatusOr<LoggedRun> Read(const StepBlock::Run& stored, bool is_wanted) {
    if (std::cmp_greater(stored.steps(), message_.step_marks_size() - step_) ||
        std::cmp_greater(stored.events(),
                         message_.event_marks_size() - event_) ||
        (stored.keyed() &&
         std::cmp_greater(stored.steps(), message_.step_keys_size() - key_)) ||
        stored.steps() > RunHead::kMaxSteps)
      return SenselessBlock();
    const size_t state_size = stored.has_state() ? ports_->state_size : 0;
    size_t size = state_size + stored.steps() * sizes_.stored_values;
    for (int event = event_, entry = sized_;
         std::cmp_less(event - event_, stored.events()); ++event) {
      if ((message_.event_flags(event) & kHasValues) == 0) continue;
      if (entry == message_.final_sizes_size()) return SenselessBlock();
      size +=
          size_t{message_.executed_sizes(entry)} + message_.final_sizes(entry);
      ++entry;
    }
    if (size > planes_.size() / kPlanes - value_) return SenselessBlock();

    // Steps with frames are decoded into further room, after the stored values.
    const size_t further =
        sizes_.files > 0 ? stored.steps() * sizes_.values : 0;
    LoggedRun run;
    if (is_wanted) {
      run = {.head = HeadOf(stored),
             .ports = ports_,
             .values = Join(size, further)};
      run.steps.reserve(stored.steps());
    }
    value_ += size;
    absl::Span<float> left = absl::MakeSpan(run.values);
    const auto take = [&left](size_t count) {
      const absl::Span<float> taken = left.subspan(0, count);
      left.remove_prefix(taken.size());
      return taken;
    };
    run.head.state = take(state_size);
    for (uint32_t i = 0; i < stored.steps(); ++i, ++step_) {
      step_time_ += message_.step_times(step_);
      const uint64_t key = stored.keyed() ? message_.step_keys(key_++) : 0;
      if (is_wanted) AddStep(take(sizes_.stored_values), key, run);
    }
    for (uint32_t i = 0; i < stored.events(); ++i) {
      const RunEvent event = NextEvent(take);
      if (is_wanted) run.events.push_back(event);
    }
    if (is_wanted && further > 0)
      RETURN_IF_ERROR(DecodeFrames(left.data(), run));
    const bool lacks_state = !run.steps.empty() && ports_->state_size > 0 &&
                             !run.steps[0].started && !stored.has_state();
    if (lacks_state) return SenselessBlock();
    return run;
  }

 private:
  // For the run whose steps have just been read.
  absl::Status DecodeFrames(float* values, LoggedRun& run) {
    size_t file = (step_ - run.steps.size()) * sizes_.files;
    for (RunStep& step : run.steps) {
      if (!DecodeFramesOfStep(*ports_, step.values, message_,
                              static_cast<int>(file), &step == run.steps.data(),
                              frames_, values)
               .ok())
        return SenselessBlock();
      step.values = values;
      values += sizes_.values;
      file += sizes_.files;
    }
    return absl::OkStatus();
  }

  absl::Status ReadPorts() {
    constexpr int64_t kMaxValues = kMaxBlockBytes / sizeof(float);
    if (message_.state_size() > kMaxValues) return SenselessBlock();
    RecordedPorts ports{
        .id = message_.ports_id(),
        .state_size = static_cast<int64_t>(message_.state_size())};
    for (const auto& [stored, side] :
         {std::pair(&message_.inputs(), &ports.inputs),
          std::pair(&message_.outputs(), &ports.outputs)}) {
      for (const StepBlock::Port& port : *stored) {
        side->push_back(
            {port.name(), {port.shape().begin(), port.shape().end()}});
        const auto size = CheckedElementCount(side->back().shape, kMaxValues);
        if (!size.ok()) return SenselessBlock();
        side->back().as_bytes = port.as_bytes();
        if (!port.has_frames()) continue;
        side->back().frames = ReadFrameFormat(port.frames(), *size);
        if (!side->back().frames) return SenselessBlock();
      }
      if (side->empty() && message_.step_marks_size() > 0)
        return SenselessBlock();
    }
    sizes_ = StepSizes::Of(ports);
    ports_ = std::make_shared<const RecordedPorts>(std::move(ports));
    return absl::OkStatus();
  }

  static RunHead HeadOf(const StepBlock::Run& stored) {
    return {.owner = stored.owner(),
            .session = stored.session(),
            .first_step = stored.first_step(),
            .version = stored.version(),
            .revision = stored.revision(),
            .earlier_mark = stored.earlier_mark(),
            .earlier_step = stored.has_earlier_step()
                                ? std::optional(stored.earlier_step())
                                : std::nullopt,
            .marked = stored.marked(),
            .from_token = stored.from_token(),
            .explored = stored.explored(),
            .keyed = stored.keyed()};
  }

  // The next `size` values, with the bits that they are stored with, and room
  // for `further` ones.
  std::vector<float> Join(size_t size, size_t further) const {
    std::vector<float> values(size + further);
    char* const bytes = reinterpret_cast<char*>(values.data());
    for (size_t plane = 0; plane < kPlanes; ++plane) {
      const char* from =
          planes_.data() + plane * (planes_.size() / kPlanes) + value_;
      for (size_t i = 0; i < size; ++i) bytes[i * kPlanes + plane] = from[i];
    }
    return values;
  }

  void AddStep(absl::Span<float> values, uint64_t key, LoggedRun& run) const {
    if (!run.steps.empty()) {
      auto* const bytes = reinterpret_cast<unsigned char*>(values.data());
      const auto* before =
          reinterpret_cast<const unsigned char*>(run.steps.back().values);
      for (size_t i = 0; i < values.size() * sizeof(float); ++i)
        bytes[i] ^= before[i];
    }
    const uint32_t flags = message_.step_flags(step_);
    run.steps.push_back({static_cast<int64_t>(step_time_), values.data(),
                         message_.step_marks(step_), flags % 2 != 0,
                         static_cast<GuardSet>(flags / 2), key});
  }

  RunEvent NextEvent(absl::FunctionRef<absl::Span<float>(size_t)> take) {
    const int at = event_++;
    const uint32_t flags = message_.event_flags(at);
    event_time_ += message_.event_times(at);
    event_step_ += message_.event_steps(at);
    RunEvent event{.time = static_cast<int64_t>(event_time_),
                   .step = event_step_,
                   .mark = message_.event_marks(at),
                   .reward = message_.event_rewards(at),
                   .closes = (flags & kCloses) != 0,
                   .terminated = (flags & kTerminated) != 0,
                   .truncated = (flags & kTruncated) != 0};
    if ((flags & kHasValues) == 0) return event;
    event.executed_port = message_.executed_ports(sized_);
    event.executed = take(message_.executed_sizes(sized_));
    event.final_observation = take(message_.final_sizes(sized_++));
    return event;
  }

  StepBlock message_;
  absl::string_view planes_;
  std::shared_ptr<const RecordedPorts> ports_;
  StepSizes sizes_;
  FrameDecoder frames_;
  // The next entries of the columns, and the next value.
  int step_ = 0;
  int key_ = 0;
  int event_ = 0;
  int sized_ = 0;
  size_t value_ = 0;
  // The sums of the entries so far.
  uint64_t step_time_ = 0;
  uint64_t event_time_ = 0;
  uint64_t event_step_ = 0;
};

}  // namespace

uint32_t BlockKeyOf(absl::string_view session) {
  return static_cast<uint32_t>(
      Fingerprint::Of(session.data(), session.size()).low);
}

void EncodeSteps(const GatheredSteps& gathered,
                 absl::FunctionRef<void(const LogBlock&)> write) {
  std::vector<uint32_t> order(gathered.runs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](uint32_t i) { return gathered.runs[i].ports; });
  BlockEncoder encoder(gathered);
  for (const uint32_t i : order) {
    const GatheredSteps::Run& run = gathered.runs[i];
    if (run.steps.size == 0 && run.events.size == 0) continue;
    if (!encoder.empty() && !encoder.Fits(run)) write(encoder.Finish());
    encoder.Add(run);
  }
  if (!encoder.empty()) write(encoder.Finish());
}

absl::StatusOr<std::vector<LoggedRun>> DecodeSteps(
    const LogBlock& block,
    absl::FunctionRef<bool(absl::string_view session)> is_wanted) {
  RETURN_IF_ERROR(CheckRecordFormat(block.summary, kFormatWithFrames, "steps"));
  BlockDecoder decoder;
  RETURN_IF_ERROR(decoder.Open(block.bytes));
  std::vector<LoggedRun> runs;
  for (const StepBlock::Run& stored : decoder.runs()) {
    const bool wanted = is_wanted(stored.session());
    ASSIGN_OR_RETURN(LoggedRun run, decoder.Read(stored, wanted));
    if (wanted) runs.push_back(std::move(run));
    GiveWay();
  }
  return runs;
}

}  // namespace reflexd
