#pragma once

#include <string>

#include "server/experience/experience_log.h"

namespace reflexd {

// Brings the steps that recorders have gathered for one destination to the log.
class StepStream final : public LogProducer {
 public:
  // Then the steps are still in the processor's cache when they are encoded.
  static constexpr int64_t kFillingBytes = 4 << 20;

  explicit StepStream(Recorder::Destination destination)
      : destination_(destination) {}

  static std::string NameFor(Recorder::Destination destination) {
    return destination == Recorder::kStore ? "steps" : "latest-steps";
  }

  std::string stream() const override { return NameFor(destination_); }
  StreamBounds BoundsOf(const api::ModelSettings& settings) const override;
  void Flush(Stepper& stepper, const Write& write) override;
  bool IsFilling(Stepper& stepper) override;
  int64_t TakeDropped(Stepper& stepper) override {
    return stepper.recorder().TakeDropped(destination_);
  }

 private:
  const Recorder::Destination destination_;
};

// Whether the model's recording is its latest rows in memory.
inline bool RecordsInMemory(const api::ModelSettings& settings) {
  return settings.record_rows() > 0 && !settings.record();
}

}  // namespace reflexd
