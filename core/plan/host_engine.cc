#include "core/plan/host_engine.h"

#include <algorithm>
#include <utility>

namespace reflexd {

absl::StatusOr<float*> HostEngine::Allocate(int64_t floats) {
  ASSIGN_OR_RETURN(AlignedBuffer buffer, AlignedBuffer::Allocate(floats));
  return memory_.emplace_back(std::move(buffer)).data();
}

absl::Status HostEngine::Write(absl::Span<const float> from, float* to) {
  return Copy(from.data(), std::ssize(from), to);
}

absl::Status HostEngine::Read(const float* from, absl::Span<float> to) {
  return Copy(from, std::ssize(to), to.data());
}

absl::Status HostEngine::Copy(const float* from, int64_t floats, float* to) {
  std::copy_n(from, floats, to);
  return absl::OkStatus();
}

absl::Status HostEngine::Zero(float* to, int64_t floats) {
  std::fill_n(to, floats, 0.0F);
  return absl::OkStatus();
}

}  // namespace reflexd
