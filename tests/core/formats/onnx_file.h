#pragma once

// ONNX files for tests. Only onnx_file.cc sees ONNX's Protobuf header.

#include <map>
#include <string>

#include "core/base/random.h"

namespace reflexd {

// A model from ONNX's text syntax: "(inputs) => (outputs) <weights> { nodes }".
std::string OnnxFile(const std::string& graph, int opset = 17,
                     const std::map<std::string, std::string>& metadata = {});

// `model` with its first initializer in an external file, under these keys.
std::string WithExternalData(const std::string& model,
                             const std::map<std::string, std::string>& keys);

// Changes a few fields. Unlike damaged bytes, the result always parses, and so
// reaches the importer.
std::string MutateOnnx(const std::string& model, Random& random);

enum class Packing { kTar, kTarGz, kZip };
std::string Pack(Packing packing,
                 const std::map<std::string, std::string>& files);

}  // namespace reflexd
