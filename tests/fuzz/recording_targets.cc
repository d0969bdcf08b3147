// What reads a recording, and the blocks that one is made from.

#include <cmath>

#include "absl/strings/str_format.h"
#include "core/formats/json.h"
#include "core/train/dataset.h"
#include "server/experience/step_blocks.h"
#include "server/learning/demonstrations.h"
#include "server/replay/recording_replay.h"
#include "tests/fuzz/targets.h"

namespace reflexd::fuzz {
namespace {

constexpr int64_t kRecordingMemory = 1 << 22;

// Models "gru" and "dense", which both take "x" and give "output".
class RecordedModels {
 public:
  RecordedModels() {
    for (const auto& [name, layer] :
         {std::pair{"gru", R"({"type": "gru", "hidden": 2})"},
          {"dense", R"({"type": "dense", "out": 2})"}}) {
      const std::string description = absl::StrFormat(
          R"({"inputs": [{"name": "x", "shape": [2]}], "seed": 1, "layers": [%s]})",
          layer);
      ModelSnapshot snapshot{.name = name,
                             .guard_settings = *GuardSettings::Parse(
                                 {"-0.5", "0.5", "0.125", ""}, "", "")};
      for (const uint64_t number : {1, 2}) {
        snapshot.active = snapshot.versions[number] =
            *Version::Load(ReadJson(description)->graph, *devices_, {});
        snapshot.active->set_number(number);
      }
      dispatcher_.Publish(std::move(snapshot));
    }
  }

  absl::Status Replay(const api::ReplayRecordingRequest& request) {
    RecordingReplay replay(dispatcher_, *store_, memory_);
    api::ReplayRecordingResponse response;
    absl::Status status = replay.Add(request);
    if (status.ok()) status = replay.Finish(response, [] { return false; });
    Require(!absl::IsInternal(status), "a refusal names its cause");
    return status;
  }

  // Null for an unknown model.
  VersionPtr Active(const std::string& model) const {
    const auto stepper = dispatcher_.Find(model);
    return stepper.ok() ? (*stepper)->model().snapshot()->active : nullptr;
  }

 private:
  const Clock clock_;
  std::unique_ptr<Devices> devices_ = *Devices::Open(DeviceChoice::kCpu, 1);
  std::unique_ptr<Store> store_ = *OpenSqliteStore("");
  MemoryBudget memory_{kRecordingMemory};
  Dispatcher dispatcher_{{}, clock_};
};

// As a dataset has them: only those that are whole, and as floats.
Arrays DatasetArraysOf(const api::ReplayRecordingRequest& request) {
  MemoryBudget memory(kRecordingMemory);
  MemoryBudget::Share share(memory);
  UploadedArrays uploaded(share);
  for (const api::Tensor& piece : request.arrays()) {
    if (!uploaded.Add(piece).ok()) return {};
  }
  if (!uploaded.CheckWhole().ok()) return {};
  Arrays arrays;
  for (const api::Tensor& piece : request.arrays()) {
    const UploadedArray* array = uploaded.Find(piece.name());
    Tensor& tensor = arrays[piece.name()] = Tensor::Filled(array->shape, 0);
    array->Read(0, absl::MakeSpan(tensor.values));
  }
  return arrays;
}

void Demonstrate(const Arrays& arrays, const Version& version) {
  const auto check = [&](const learn::Transition& step) {
    Require(std::ssize(step.observation) == version.plan().input_size() &&
                std::ssize(step.action) == version.plan().output_size(),
            "a demonstration fits its policy");
    Require(!FindNonFinite(step.observation) &&
                !FindNonFinite(step.next_observation) &&
                !FindNonFinite(step.state) && !FindNonFinite(step.action) &&
                std::isfinite(step.reward),
            "a demonstration is finite");
    return absl::OkStatus();
  };
  ReadDemonstrations(arrays, version.graph(), 0, check).IgnoreError();
}

void TakeBatch(Arrays arrays, const Version& version) {
  std::vector<std::string> notices;
  const auto dataset =
      Dataset::From(std::move(arrays), version.plan(), Loss(), notices);
  if (dataset.ok())
    dataset->Take({dataset->sequences() - 1}, 0, dataset->steps());
}

}  // namespace

bool Recording(absl::string_view bytes) {
  static auto* const kModels = new RecordedModels;
  api::ReplayRecordingRequest request;
  if (!request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())))
    return false;
  if (const VersionPtr version = kModels->Active(request.model())) {
    Arrays arrays = DatasetArraysOf(request);
    Demonstrate(arrays, *version);
    TakeBatch(std::move(arrays), *version);
  }
  return kModels->Replay(request).ok();
}

bool BlockOfSteps(absl::string_view bytes) {
  const absl::Status status =
      DecodeSteps({.bytes = std::string(bytes)}, [](absl::string_view) {
        return true;
      }).status();
  Require(status.ok() || absl::IsDataLoss(status), "damage is called that");
  return status.ok();
}

}  // namespace reflexd::fuzz
