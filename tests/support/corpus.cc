#include "tests/support/corpus.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>

#include "tests/support/testing.h"

namespace reflexd {

std::string CorpusPath(const std::string& relative) {
  const char* root = std::getenv("REFLEXD_CORPUS");
  return (root != nullptr ? root : SourcePath("../shared/corpus")) + "/" +
         relative;
}

bool HaveCorpus() { return std::filesystem::exists(CorpusPath("rltools")); }

std::vector<std::string> ServedRltoolsCases() {
  return {"conv_pool",  "embedding_gru", "gru_fast_tanh", "gru_initial_state",
          "legacy_ppo", "raptor",        "sac_mlp",       "standardize_mlp",
          "tar_gru",    "td3_mlp"};
}

CorpusCase ReadRltoolsCase(const std::string& name) {
  const std::string folder = CorpusPath("rltools/" + name);
  const auto json = nlohmann::json::parse(std::ifstream(folder + "/case.json"));
  const auto tensor = [](const nlohmann::json& entry) {
    return Tensor{entry.at("shape"), entry.at("data")};
  };
  const std::string hdf5 = folder + "/model.h5";
  return {std::filesystem::exists(hdf5) ? hdf5 : folder + "/model.tar",
          tensor(json.at("inputs").at("input")),
          tensor(json.at("outputs").at("output")), json.at("atol")};
}

}  // namespace reflexd
