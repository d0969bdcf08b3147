#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/graph/builder.h"

namespace reflexd::onnx_import {

using MetadataEntries = std::vector<std::pair<std::string, std::string>>;

// Sets the entries that fit the limits. Returns a notice if any is left out.
std::vector<std::string> EmitMetadata(const MetadataEntries& entries,
                                      GraphBuilder& builder);

}  // namespace reflexd::onnx_import
