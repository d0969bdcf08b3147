#pragma once

#include <vector>

#include "reflex/v1/inference.pb.h"
#include "server/services/convert.h"
#include "server/sessions/report.h"

namespace reflexd {

// Presents a message's reports. Reusing one allocates nothing.
class ReportReader {
 public:
  // The result borrows from `messages` and from this object. If a tensor cannot
  // be read, it is empty and `error` says why.
  absl::Span<const Report> Read(const Repeated<api::Report>& messages);
  const absl::Status& error() const { return error_; }

 private:
  struct Decoded {
    TensorReader final_observations;
    std::vector<float> executed;
  };

  static absl::Status View(const api::Report& message, Decoded& decoded,
                           Report& report);

  std::vector<Report> reports_;
  std::vector<Decoded> decoded_;
  absl::Status error_;
};

}  // namespace reflexd
