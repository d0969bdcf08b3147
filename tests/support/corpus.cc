#include "tests/support/corpus.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "tests/support/testing.h"

namespace reflexd {

constexpr char kOnnxFixtures[] = "tests/data/onnx/recorded/";

std::string CorpusPath(const std::string& relative) {
  const char* root = std::getenv("REFLEXD_CORPUS");
  return (root != nullptr ? root : SourcePath("../shared/corpus")) + "/" +
         relative;
}

bool HaveCorpus() { return std::filesystem::exists(CorpusPath("rltools")); }

RecordedCase ReadCase(const std::string& json_path,
                      const std::string& model_path) {
  const auto json = nlohmann::json::parse(std::ifstream(json_path));
  const auto tensors = [&](const char* key) {
    std::map<std::string, Tensor> ports;
    for (const auto& [name, entry] : json.at(key).items()) {
      ports[name] = {entry.at("shape"), entry.at("data")};
    }
    return ports;
  };
  RecordedCase c{model_path, tensors("inputs"), tensors("outputs")};
  for (const auto& pair : json.value("state", nlohmann::json::array())) {
    c.state_inputs.push_back(pair.at(0));
  }
  c.tolerance = json.at("atol");
  return c;
}

std::vector<std::string> OnnxCorpusCases() {
  return {"godot_sb3_sac",           "holosoma_g1_fastsac",
          "kscale_zbot_history",     "limx_tron1_unbatched",
          "made_gru_2layer",         "made_grucell_dynamo",
          "made_isaaclab_lstm",      "made_sb3_cnn_uint8",
          "made_transformer_dynamo", "made_transformer_torchscript",
          "mjlab_g1_external_data",  "mjlab_g1_spinkick_motion",
          "mlagents_car_conv",       "mlagents_sorter_attention",
          "playground_go1_tf2onnx",  "sru_b2w_lstm"};
}

std::vector<std::string> OnnxFixtures() {
  std::set<std::string> names;
  for (const auto& file :
       std::filesystem::directory_iterator(SourcePath(kOnnxFixtures))) {
    names.insert(file.path().stem());
  }
  return {names.begin(), names.end()};
}

RecordedCase ReadOnnxCase(const std::string& name) {
  const std::string fixture = SourcePath(kOnnxFixtures + name);
  if (std::filesystem::exists(fixture + ".json")) {
    return ReadCase(fixture + ".json", fixture + ".onnx");
  }
  const std::string folder = CorpusPath("onnx/" + name);
  return ReadCase(folder + "/case.json", folder + "/model.onnx");
}

std::vector<std::string> ServedRltoolsCases() {
  return {"conv_pool",  "embedding_gru", "gru_fast_tanh", "gru_initial_state",
          "legacy_ppo", "raptor",        "sac_mlp",       "standardize_mlp",
          "tar_gru",    "td3_mlp"};
}

CorpusCase ReadRltoolsCase(const std::string& name) {
  const std::string folder = CorpusPath("rltools/" + name);
  const std::string hdf5 = folder + "/model.h5";
  const RecordedCase c =
      ReadCase(folder + "/case.json",
               std::filesystem::exists(hdf5) ? hdf5 : folder + "/model.tar");
  return {c.model_path, c.inputs.at("input"), c.outputs.at("output"),
          c.tolerance};
}

}  // namespace reflexd
