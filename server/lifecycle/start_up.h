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

// Loads every stored model, and then applies what has changed in the flags
// since the last start. An unchanged flag overrides nothing that was done
// meanwhile. If the disk has no room for a file, the stored versions are served
// without it.
absl::Status StartModels(Catalog& catalog, Store& store, Devices& devices,
                         const std::map<std::string, ModelFlags>& flags);

}  // namespace reflexd
