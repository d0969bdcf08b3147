#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "reflexd/client.h"

namespace reflexd::client {

// An Input that owns its elements.
struct KeptInput {
  std::string name;
  std::vector<float> values;
  std::vector<uint8_t> bytes;
  std::vector<int64_t> shape;
  std::vector<std::vector<uint8_t>> files;
  bool bgr = false;
  std::optional<PixelRange> range;
};
using KeptInputs = std::vector<KeptInput>;

std::vector<Input> Borrow(const KeptInputs& kept);

// The observations of a robot's last control ticks.
class InputHistory {
 public:
  // With 0 ticks, the model takes one observation and has no axis for ticks.
  explicit InputHistory(int64_t ticks) : length_(ticks) {}

  // The inputs stand for that many ticks. With 0, they replace the newest.
  void Add(const std::vector<Input>& inputs, int64_t ticks);
  // The next inputs stand for all ticks.
  void Forget() { ticks_.clear(); }
  // Each input with all its ticks, oldest first.
  absl::StatusOr<KeptInputs> Join() const;

 private:
  int64_t length_;
  std::deque<std::shared_ptr<const KeptInputs>> ticks_;
};

}  // namespace reflexd::client
