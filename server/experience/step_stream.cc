#include "server/experience/step_stream.h"

#include <algorithm>
#include <utility>

#include "server/experience/step_blocks.h"

namespace reflexd {
namespace {

constexpr uint64_t kDefaultRecordBytes = uint64_t{1} << 30;
constexpr uint64_t kDefaultRecordSeconds = uint64_t{7} * 24 * 3600;
// Larger settings mean no bound, and would overflow.
constexpr uint64_t kLargestRecordBytes = uint64_t{1} << 60;
constexpr uint64_t kLongestRecordSeconds = uint64_t{1} << 32;

uint64_t SettingOr(uint64_t setting, uint64_t usual, uint64_t largest) {
  return setting == 0 ? usual : std::min(setting, largest);
}

}  // namespace

StreamBounds StepStream::BoundsOf(const api::ModelSettings& settings) const {
  if (destination_ == Recorder::kMemory) {
    if (!RecordsInMemory(settings)) return {};
    return {.max_bytes = kMaxStreamBytesInMemory,
            .records_in_memory = settings.record_rows()};
  }
  // These hold with `record` off too, so that it keeps what has been recorded.
  return {.max_bytes = static_cast<int64_t>(
              SettingOr(settings.record_max_bytes(), kDefaultRecordBytes,
                        kLargestRecordBytes)),
          .max_age = std::chrono::seconds(
              SettingOr(settings.record_max_seconds(), kDefaultRecordSeconds,
                        kLongestRecordSeconds))};
}

void StepStream::Flush(Stepper& stepper, const Write& write) {
  std::unique_ptr<GatheredSteps> steps = stepper.recorder().Take(destination_);
  if (steps == nullptr) return;
  EncodeSteps(*steps, write);
  stepper.recorder().Return(std::move(steps));
}

bool StepStream::IsFilling(Stepper& stepper) {
  return stepper.recorder().BytesFor(destination_) > kFillingBytes;
}

}  // namespace reflexd
