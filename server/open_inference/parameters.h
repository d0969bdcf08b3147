#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "inference/open_inference.pb.h"
#include "server/observe/clock.h"

namespace reflexd::open_inference {

// What a request's `parameters` ask for.
struct Parameters {
  std::string sequence;  // The session's id. Empty outside a sequence.
  bool start = false;
  bool end = false;
  std::optional<uint64_t> step;
  bool explore = false;
  std::optional<uint64_t> noise_key;
  TimePoint deadline = kNever;

  // Reusing one allocates nothing. After an error it holds those that were
  // good.
  absl::Status Read(const inference::ModelInferRequest& request, TimePoint now);
};

// Empty text gives 0, the active version.
absl::StatusOr<uint64_t> ParseVersion(const std::string& text);

}  // namespace reflexd::open_inference
