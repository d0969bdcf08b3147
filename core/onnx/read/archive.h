#pragma once

#include <map>
#include <string>

#include "absl/strings/string_view.h"

namespace reflexd::onnx_import {

// Contents by path, without "./".
using Members = std::map<std::string, std::string>;

// The plain files of a tar, tar.gz or zip. Nothing touches the disk, links are
// left out, and it expands to a small multiple of its size at most.
Members ReadArchive(absl::string_view bytes);

// A tar whose bytes depend on nothing but `members`.
std::string WriteTar(const Members& members);

// Whether it ends in ".onnx", and is not one of macOS's companion files.
bool IsModelPath(absl::string_view path);
// Reads only the names. False for a damaged archive.
bool HasModelPath(absl::string_view archive);

}  // namespace reflexd::onnx_import
