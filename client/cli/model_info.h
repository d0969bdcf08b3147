#pragma once

#include <string>

#include "client/cli/output.h"
#include "core/formats/checkpoint.h"
#include "reflex/v1/models.pb.h"

namespace reflexd::cli {

// What a server would say of the file, less what only a server knows.
reflex::v1::ModelInfo DescribeCheckpoint(const Checkpoint& checkpoint);

// "position [3], goal [2]".
std::string PortsText(
    const google::protobuf::RepeatedPtrField<reflex::v1::PortInfo>& ports);

// Prints `facts`, which are label and value, and then what `model` holds.
void PrintModel(Table facts, const reflex::v1::ModelInfo& model);

}  // namespace reflexd::cli
