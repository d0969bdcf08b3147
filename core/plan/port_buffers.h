#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "core/plan/plan.h"

namespace reflexd {

// Room for a batch's values, [rows, size] for each port, one after another.
class PortBuffers {
 public:
  PortBuffers() = default;
  PortBuffers(const std::vector<PlannedPort>& ports, int64_t rows) {
    Reset(ports, rows);
  }
  PortBuffers(const PortBuffers&) = delete;
  PortBuffers& operator=(const PortBuffers&) = delete;

  // It allocates only to grow.
  void Reset(const std::vector<PlannedPort>& ports, int64_t rows) {
    int64_t size = 0;
    for (const PlannedPort& port : ports) size += rows * port.size;
    values_.resize(size);
    starts_.clear();
    float* next = values_.data();
    for (const PlannedPort& port : ports)
      starts_.push_back(std::exchange(next, next + rows * port.size));
  }

  float* const* ports() const { return starts_.data(); }
  absl::Span<const float> values() const { return values_; }

 private:
  std::vector<float> values_;
  std::vector<float*> starts_;
};

}  // namespace reflexd
