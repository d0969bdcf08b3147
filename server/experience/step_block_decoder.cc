#include <algorithm>
#include <utility>

#include "core/base/give_way.h"
#include "core/base/status.h"
#include "reflex/stored/experience.pb.h"
#include "server/experience/logged_frames.h"
#include "server/experience/step_block_format.h"
#include "server/experience/step_blocks.h"

namespace reflexd {
namespace {

using ::reflex::stored::StepBlock;

absl::Status DamagedSteps() {
  return absl::DataLossError("a block of steps is damaged");
}

class BlockDecoder {
 public:
  absl::Status Open(absl::string_view bytes) {
    uint32_t size = 0;
    if (bytes.size() < sizeof(size)) return DamagedSteps();
    bytes.remove_prefix(
        bytes.copy(reinterpret_cast<char*>(&size), sizeof(size)));
    if (size > bytes.size() ||
        !message_.ParseFromArray(bytes.data(), static_cast<int>(size)))
      return DamagedSteps();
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
    return is_even && has_its_files ? absl::OkStatus() : DamagedSteps();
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
      return DamagedSteps();
    const size_t state_size = stored.has_state() ? ports_->state_size : 0;
    size_t size = state_size + stored.steps() * sizes_.stored_values;
    for (int event = event_, entry = sized_;
         std::cmp_less(event - event_, stored.events()); ++event) {
      if ((message_.event_flags(event) & kHasValues) == 0) continue;
      if (entry == message_.final_sizes_size()) return DamagedSteps();
      size +=
          size_t{message_.executed_sizes(entry)} + message_.final_sizes(entry);
      ++entry;
    }
    if (size > planes_.size() / kPlanes - value_) return DamagedSteps();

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
    if (lacks_state) return DamagedSteps();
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
        return DamagedSteps();
      step.values = values;
      values += sizes_.values;
      file += sizes_.files;
    }
    return absl::OkStatus();
  }

  absl::Status ReadPorts() {
    constexpr int64_t kMaxValues = kMaxBlockBytes / sizeof(float);
    if (message_.state_size() > kMaxValues) return DamagedSteps();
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
        if (!size.ok()) return DamagedSteps();
        side->back().as_bytes = port.as_bytes();
        if (!port.has_frames()) continue;
        side->back().frames = ReadFrameFormat(port.frames(), *size);
        if (!side->back().frames) return DamagedSteps();
      }
      if (side->empty() && message_.step_marks_size() > 0)
        return DamagedSteps();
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
