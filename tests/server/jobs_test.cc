#include "server/training/jobs.h"

#include "tests/support/testing.h"

namespace reflexd {
namespace {

TEST(Jobs, AStartThatIsCancelledLeavesNoJobAndNoData) {
  const auto store = Must(OpenSqliteStore(""));
  const auto devices = Must(Devices::Open(DeviceChoice::kCpu, 1));
  const Clock clock;
  Dispatcher dispatcher({}, clock);
  Catalog catalog({.max_model_bytes = 1 << 20}, *store, *devices, dispatcher);
  Jobs jobs(catalog, 1 << 20);
  const Tensor rows = Tensor::Filled({4, 1}, 1);
  Datasets& datasets = jobs.context().datasets;
  api::StartJobRequest request;
  request.set_model("m");
  request.set_description(
      R"({"inputs": [{"shape": [1]}], "seed": 1, "layers": [{"type": "dense", "out": 1}]})");
  request.set_dataset(
      Must(datasets.Add({{"input", rows}, {"output", rows}})).id());
  request.set_owns_datasets(true);
  api::Job job;
  EXPECT_TRUE(absl::IsCancelled(jobs.Start(
      request, [] { return true; }, job)));
  EXPECT_TRUE(jobs.List().empty());
  EXPECT_TRUE(Must(store->ReadObjects("job")).empty());
  EXPECT_TRUE(datasets.List()->empty());
}

}  // namespace
}  // namespace reflexd
