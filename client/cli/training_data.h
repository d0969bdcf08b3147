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

// The same for all that a recording's .npz says of its steps.
absl::StatusOr<std::string> UploadRecording(const Connection& server,
                                            const std::string& path);

// Checks a JSON description, and makes `request` start from it.
absl::StatusOr<reflex::v1::ModelInfo> ReadDescription(
    const std::string& path, reflex::v1::StartJobRequest& request);

}  // namespace reflexd::cli
