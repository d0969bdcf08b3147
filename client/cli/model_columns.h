#pragma once

// The ports that a CSV's header may name, for each use of such a file.

#include <cstdint>
#include <string>
#include <vector>

#include "client/arrays/csv_ports.h"
#include "reflex/v1/models.pb.h"

namespace reflexd::cli {

// The inputs, and any outputs as their targets. To a model with state, the rows
// are the steps of one sequence.
std::vector<arrays::CsvPort> AnalysisColumns(
    const reflex::v1::ModelInfo& model);

// The inputs that reach a Standardize layer, joined in the order in which it
// reads them. An empty `layer` is the model's only one.
std::vector<arrays::CsvPort> StandardizerColumns(
    const reflex::v1::ModelInfo& model, const std::string& layer);

}  // namespace reflexd::cli
