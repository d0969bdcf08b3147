#include "core/plan/input_rows.h"

namespace reflexd {

void InputRows::Reset(const Plan& plan, int64_t rows,
                      absl::FunctionRef<bool(size_t port)> as_bytes) {
  const auto floats_for = [](const InputValues& port) {
    return (port.size_in_bytes() + sizeof(float) - 1) / sizeof(float);
  };
  const auto view = [](bool bytes, const float* start, size_t size) {
    return bytes ? InputValues::OfBytes(start, size) : InputValues(start, size);
  };
  ports_.clear();
  size_t needed = 0;
  for (const PlannedPort& port : plan.inputs) {
    ports_.push_back(view(as_bytes(ports_.size()), nullptr, rows * port.size));
    needed += floats_for(ports_.back());
  }
  if (needed > capacity_) {
    memory_ = std::make_unique_for_overwrite<float[]>(needed);
    capacity_ = needed;
  }
  const float* next = memory_.get();
  for (InputValues& port : ports_) {
    port = view(port.are_bytes(), next, port.size());
    next += floats_for(port);
  }
}

void InputRows::Reset(const Plan& plan, int64_t rows) {
  Reset(plan, rows, [&](size_t port) { return plan.inputs[port].uint8; });
}

}  // namespace reflexd
