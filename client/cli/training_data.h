#pragma once

#include <string>

#include "client/arrays/arrays.h"
#include "client/cli/connection.h"

namespace reflexd::cli {

// Reads the arrays that training `model` needs from an .npz, or from a table,
// and uploads them. Unless a header names them, a table's columns are the
// inputs and then the targets. Returns the dataset's id.
absl::StatusOr<std::string> UploadTrainingData(
    const Connection& server, const std::string& path,
    const arrays::CsvOptions& csv, const reflex::v1::ModelInfo& model,
    const reflex::v1::TrainingSettings& settings);

}  // namespace reflexd::cli
