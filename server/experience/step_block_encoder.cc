#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/base/give_way.h"
#include "reflex/stored/experience.pb.h"
#include "server/experience/logged_frames.h"
#include "server/experience/step_block_format.h"
#include "server/experience/step_blocks.h"
#include "server/sessions/fingerprint.h"

namespace reflexd {
namespace {

using ::reflex::stored::StepBlock;

// Larger blocks compress more cheaply, but a query for one robot has to read
// its neighbours too.
constexpr size_t kBlockFloats = 32 << 10;
constexpr int kBlockEntries = 8 << 10;
// So that the compressor gives way often, even within a block of large images.
constexpr size_t kLongestPart = 64 << 10;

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
    std::ignore = message_.SerializeWithCachedSizesToArray(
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

}  // namespace reflexd
