#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "server/models/guard_settings.h"
#include "server/sessions/recorded_ports.h"

namespace reflexd {

// Steps of one session with consecutive numbers, each going on from the one
// before. With its first state, a run can be replayed by itself.
struct RunHead {
  static constexpr uint32_t kMaxSteps = 256;

  std::string owner;
  std::string session;
  uint64_t first_step = 0;
  uint64_t version = 0;
  uint64_t revision = 0;
  // Of the step that the first one went on from, as far as that is known.
  uint32_t earlier_mark = 0;
  std::optional<uint64_t> earlier_step;
  bool marked = false;  // The robot sent its marks.
  bool from_token = false;
  bool explored = false;
  bool keyed = false;             // Its steps have keys. See Version::IsKeyed.
  absl::Span<const float> state;  // Empty for the initial one.
};

struct RunStep {
  // Whole microseconds, in nanoseconds. The last three digits keep the order of
  // steps that were answered together.
  int64_t time = 0;
  const float* values = nullptr;  // Each input, and then each output.
  uint32_t mark = 0;
  bool started = false;
  GuardSet clamped = 0;
  uint64_t step_key = 0;  // For ops::DrawNoise.
  // Only among GatheredSteps: where its entries in `files` start. They stand
  // for the inputs that have `frames` or are kept `as_bytes`, which `values`
  // then leaves out.
  size_t first_file = 0;
};

// What a robot said of a step afterwards: its outcome, or that it was its last.
struct RunEvent {
  int64_t time = 0;
  uint64_t step = 0;  // Unknown at a close.
  uint32_t mark = 0;  // 0 if the robot sends none.
  float reward = 0;
  bool closes = false;
  bool terminated = false;
  bool truncated = false;
  uint32_t executed_port = 0;
  absl::Span<const float> executed;
  absl::Span<const float> final_observation;
};

// Floats that never move. Reusing one allocates nothing once it has grown.
class FloatArena {
 public:
  float* Allocate(size_t size);
  absl::Span<const float> Copy(absl::Span<const float> values);
  absl::string_view CopyBytes(absl::string_view bytes);
  void Clear();
  size_t used() const { return used_; }

 private:
  std::vector<std::unique_ptr<float[]>> chunks_;
  std::vector<std::unique_ptr<float[]>> large_;
  size_t chunks_used_ = 0;
  absl::Span<float> free_;
  size_t used_ = 0;
};

// What a Recorder gathers between two flushes. Not thread-safe.
struct GatheredSteps {
  static constexpr uint32_t kNone = UINT32_MAX;

  // A run's entries in `steps` or in `events`.
  struct Chain {
    uint32_t first = kNone;
    uint32_t last = kNone;
    uint32_t size = 0;
  };

  template <typename T>
  struct Linked {
    T entry;
    uint32_t next = kNone;
  };

  struct Run {
    RunHead head;
    uint32_t ports = kNone;  // An index, unless it has only events.
    Chain steps;
    Chain events;
  };

  template <typename T>
  static void Append(const T& entry, Chain& chain,
                     std::vector<Linked<T>>& all) {
    const auto index = static_cast<uint32_t>(all.size());
    (chain.size++ == 0 ? chain.first : all[chain.last].next) = index;
    chain.last = index;
    all.push_back({entry});
  }

  int64_t bytes() const;
  void Clear();

  std::vector<RecordedPorts> ports;
  std::vector<Run> runs;
  std::vector<Linked<RunStep>> steps;
  std::vector<Linked<RunEvent>> events;
  std::vector<absl::string_view> files;  // They lie in `values`.
  FloatArena values;
  // By the hash of a session's key.
  absl::flat_hash_map<size_t, uint32_t> latest_run;
};

}  // namespace reflexd
