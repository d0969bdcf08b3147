#pragma once

#include <memory>
#include <vector>

#include "core/base/aligned_buffer.h"
#include "core/plan/engine.h"

namespace reflexd {

// All of an Engine in ordinary memory but its Run and Update.
class HostEngine : public Engine {
 public:
  absl::StatusOr<float*> Allocate(int64_t floats) override;
  absl::Status Write(absl::Span<const float> from, float* to) override;
  absl::Status Read(const float* from, absl::Span<float> to) override;
  absl::Status Copy(const float* from, int64_t floats, float* to) override;
  absl::Status Zero(float* to, int64_t floats) override;

 private:
  std::vector<AlignedBuffer> memory_;
};

}  // namespace reflexd
