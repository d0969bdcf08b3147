#include "server/training/jobs.h"

#include "core/base/sha256.h"
#include "server/lifecycle/start_up.h"
#include "server/lifecycle/upload.h"
#include "server/lifecycle/versions.h"
#include "server/training/hold_rules.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

class JobsTest : public testing::Test {
 protected:
  static std::string Description(int mean = 0) {
    return absl::StrFormat(
        R"({"inputs": [{"shape": [1]}], "seed": 1, "layers": [
            {"type": "standardize", "parameters": {"mean": [%d], "precision": [1]}},
            {"type": "dense", "out": 1}]})",
        mean);
  }

  // These are no person's changes, so as in the first release none is counted.
  void Add(const std::string& model, bool hold = false, int mean = 0) {
    api::UploadCheckpointRequest header;
    header.set_model(model);
    header.set_hold(hold);
    header.set_sha256(Sha256Hex(Description(mean)));
    api::UploadCheckpointResponse response;
    Must(AddVersion(catalog_, *devices_, header, Description(mean), {},
                    response, [](Edit&) { return absl::OkStatus(); }));
  }
  void Change(const std::string& model, const std::function<void(Edit&)>& how) {
    api::UpdateModelResponse unused;
    Must(catalog_.Change(model, {}, unused, [&](Edit& edit) {
      how(edit);
      return absl::OkStatus();
    }));
  }

  const std::unique_ptr<Store> store_ = Must(OpenSqliteStore(""));
  const std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  const Clock clock_{};
  Dispatcher dispatcher_{{}, clock_};
  Catalog catalog_{
      {.max_model_bytes = 1 << 24}, *store_, *devices_, dispatcher_};
};

TEST_F(JobsTest, AStartThatIsCancelledLeavesNoJobAndNoData) {
  Jobs jobs(catalog_, *store_, *devices_, 1 << 20);
  const Tensor rows = Tensor::Filled({4, 1}, 1);
  Datasets& datasets = jobs.context().datasets;
  api::StartJobRequest request;
  request.set_model("m");
  request.set_description(Description());
  request.set_dataset(
      Must(datasets.Add({{"input", rows}, {"output", rows}})).id());
  request.set_owns_datasets(true);
  api::Job job;
  EXPECT_TRUE(absl::IsCancelled(jobs.Start(
      request, [] { return true; }, job)));
  EXPECT_TRUE(jobs.List().empty());
  EXPECT_TRUE(Must(store_->ReadObjects("job")).empty());
  EXPECT_TRUE(datasets.List()->empty());
}

TEST_F(JobsTest, AJobOfTheFirstReleaseIsHeldIfItsModelShowsAChange) {
  Add("other", /*hold=*/false, /*mean=*/7);
  const Graph revised =
      Must(Must(catalog_.Find("other"))->Find(0))->loaded->graph();
  const auto is_held_after = [&](const std::string& model,
                                 const std::function<void()>& change) {
    Add(model);
    Add(model, /*hold=*/true);
    Change(model, [](Edit& edit) {
      Must(edit.Change(2))->record.mutable_created()->set_seconds(1);
    });
    stored::Job record;
    record.mutable_job()->set_id("job");
    record.mutable_job()->mutable_created()->set_seconds(2);
    record.mutable_job()->set_parent_version(1);
    record.set_expected_version(1);
    change();
    const auto state = Must(catalog_.Find(model));
    return !OperatorsObjection(*state, record,
                               Must(state->Find(1))->loaded->graph())
                .empty();
  };
  const auto is_held_after_edit = [&](const std::string& model,
                                      const std::function<void(Edit&)>& how) {
    return is_held_after(model, [&] { Change(model, how); });
  };
  EXPECT_FALSE(is_held_after("untouched", [] {}));
  EXPECT_TRUE(is_held_after("upload", [&] { Add("upload"); }));
  EXPECT_TRUE(is_held_after("held", [&] { Add("held", /*hold=*/true); }));
  EXPECT_TRUE(is_held_after_edit(
      "canary", [](Edit& edit) { edit.state.record.set_canary_version(2); }));
  EXPECT_TRUE(is_held_after_edit("frozen", [](Edit& edit) {
    Must(edit.Change(1))->record.set_frozen(true);
  }));
  EXPECT_FALSE(is_held_after_edit("revised-before", [](Edit& edit) {
    Must(edit.Change(1))->record.set_revision(1);
  }));
  EXPECT_TRUE(is_held_after_edit("revised-since", [&](Edit& edit) {
    KeptVersion& parent = *Must(edit.Change(1));
    parent.record.set_revision(1);
    parent.revision = std::make_shared<const Revision>(1, revised);
  }));
}

TEST_F(JobsTest, AFileThatTheFirstReleaseMayHaveForgottenIsHeld) {
  Add("m");
  api::DeleteModelRequest request;
  request.set_model("m");
  api::DeleteModelResponse response;
  ASSERT_OK(DeleteModel(catalog_, dispatcher_, request, response));
  Add("m", /*hold=*/false, /*mean=*/7);
  const TempDir files;
  ASSERT_OK(StartModels(catalog_, *store_, *devices_,
                        {{"m", {.file = files.Write("m", Description())}}}));
  const auto model = Must(catalog_.Find("m"));
  EXPECT_EQ(model->record.active_version(), 2);
  EXPECT_OK(model->Find(3));
}

}  // namespace
}  // namespace reflexd
