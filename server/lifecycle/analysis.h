#pragma once

#include <functional>

#include "server/lifecycle/catalog.h"
#include "server/models/inputs.h"

namespace reflexd {

struct AnalysisData {
  std::vector<InputTensor> inputs;  // The request's.
  std::vector<InputTensor> targets;
  std::function<absl::Status()> keep_going;  // An error from it ends the run.
};

// Models.AnalyzeModel. Slow, and it may take a gibibyte.
absl::Status AnalyzeModel(Catalog& catalog,
                          const api::AnalyzeModelRequest& request,
                          const AnalysisData& data,
                          api::AnalyzeModelResponse& response);

}  // namespace reflexd
