#include "server/sessions/gathered_steps.h"

#include <algorithm>

namespace reflexd {
namespace {

constexpr size_t kChunkFloats = 1 << 16;
// What a burst has grown beyond these is not kept.
constexpr size_t kMaxKeptChunks = 64;
constexpr size_t kMaxKeptEntries = 1 << 18;

template <typename T>
void ClearEntries(std::vector<T>& entries) {
  entries.clear();
  if (entries.capacity() > kMaxKeptEntries) entries.shrink_to_fit();
}

}  // namespace

float* FloatArena::Allocate(size_t size) {
  used_ += size;
  if (size > kChunkFloats / 4) {
    return large_.emplace_back(std::make_unique_for_overwrite<float[]>(size))
        .get();
  }
  if (size > free_.size()) {
    if (chunks_used_ == chunks_.size())
      chunks_.push_back(std::make_unique_for_overwrite<float[]>(kChunkFloats));
    free_ = {chunks_[chunks_used_++].get(), kChunkFloats};
  }
  float* const start = free_.data();
  free_.remove_prefix(size);
  return start;
}

absl::Span<const float> FloatArena::Copy(absl::Span<const float> values) {
  if (values.empty()) return {};
  float* const copy = Allocate(values.size());
  std::ranges::copy(values, copy);
  return {copy, values.size()};
}

absl::string_view FloatArena::CopyBytes(absl::string_view bytes) {
  char* const copy =
      reinterpret_cast<char*>(Allocate(bytes.size() / sizeof(float) + 1));
  return {copy, bytes.copy(copy, bytes.size())};
}

void FloatArena::Clear() {
  chunks_.resize(std::min(chunks_.size(), kMaxKeptChunks));
  large_.clear();
  chunks_used_ = 0;
  free_ = {};
  used_ = 0;
}

int64_t GatheredSteps::bytes() const {
  constexpr size_t kNameBytes = 128;
  return static_cast<int64_t>(
      values.used() * sizeof(float) + runs.size() * (sizeof(Run) + kNameBytes) +
      steps.size() * sizeof(steps[0]) + events.size() * sizeof(events[0]) +
      files.size() * sizeof(files[0]));
}

void GatheredSteps::Clear() {
  ports.clear();
  ClearEntries(runs);
  ClearEntries(steps);
  ClearEntries(events);
  ClearEntries(files);
  values.Clear();
  // Unlike clear, this keeps the table's memory.
  latest_run.erase(latest_run.begin(), latest_run.end());
}

}  // namespace reflexd
