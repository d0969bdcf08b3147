#pragma once

#include "reflex/v1/analysis.pb.h"

namespace reflexd::cli {

// A table with a row for each layer's result and each of its parameters.
void PrintAnalysis(const reflex::v1::AnalyzeModelResponse& analysis);

}  // namespace reflexd::cli
