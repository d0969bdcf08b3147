#pragma once

#include <map>
#include <string>

#include "core/formats/checkpoint.h"
#include "server/lifecycle/catalog.h"

namespace reflexd {

// What the flags say of one model.
struct ModelFlags {
  std::string file;  // May be empty for a model that the store holds.
  api::ModelSettings settings;
  ImportOptions import;
};

// Loads every stored model, and then makes a version of each file that is not
// the one that its model last started with.
absl::Status StartModels(Catalog& catalog,
                         const std::map<std::string, ModelFlags>& flags);

}  // namespace reflexd
