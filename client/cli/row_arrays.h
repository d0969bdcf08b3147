#pragma once

#include <algorithm>
#include <string>

#include "reflex/v1/models.pb.h"

namespace reflexd::cli {

// What a recording of `model` calls an array such as "mask", which has a value
// for each row. A port keeps its name, so that array may have a suffix.
inline std::string RowArrayName(const reflex::v1::ModelInfo& model,
                                std::string name) {
  const auto is_among = [&](const auto& ports) {
    return std::ranges::count(ports, name, &reflex::v1::PortInfo::name) > 0;
  };
  while (is_among(model.inputs()) || is_among(model.outputs())) name += '_';
  return name;
}

}  // namespace reflexd::cli
