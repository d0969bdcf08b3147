#include <filesystem>
#include <future>

#include "core/base/random.h"
#include "core/base/sha256.h"
#include "server/experience/recording.h"
#include "server/experience/step_stream.h"
#include "server/experience/used_steps.h"
#include "server/lifecycle/upload.h"
#include "tests/server/serving_rig.h"

namespace reflexd {
namespace {

using testing::ElementsAre;

// A run of a robot that sends marks. Step n is answered at `time` + n, and has
// the mark 100 + n unless it is `astray`.
LoggedRun MarkedRun(int64_t time, uint32_t first, uint32_t count,
                    uint32_t earlier, bool astray = false) {
  LoggedRun run{.head = {.first_step = first,
                         .earlier_mark = 100 + earlier,
                         .marked = true}};
  for (uint32_t n = first; n < first + count; ++n)
    run.steps.push_back({.time = time + n, .mark = (astray ? 900 : 100) + n});
  return run;
}

std::vector<uint32_t> MarksUsed(const std::vector<LoggedRun>& runs) {
  std::vector<uint32_t> marks;
  for (const LoggedStep& step : UsedSteps(runs)) marks.push_back(step.mark());
  return marks;
}

TEST(UsedStepsTest, AReplicaWhoseClockIsBehindChangesNoOrder) {
  std::vector<LoggedRun> runs = {MarkedRun(1000, 1, 4, 0),
                                 MarkedRun(997, 5, 3, 4)};
  runs[1].events.push_back({.time = 1001, .step = 4, .mark = 104, .reward = 7});
  EXPECT_THAT(MarksUsed(runs), ElementsAre(101, 102, 103, 104, 105, 106, 107));
  ASSERT_NE(UsedSteps(runs)[3].report, nullptr);
  EXPECT_EQ(UsedSteps(runs)[3].report->reward, 7);
}

TEST(UsedStepsTest, AReplicaThatRunsAStepLateAddsNothing) {
  const LoggedRun start = MarkedRun(1000, 1, 2, 0);
  const LoggedRun rest = MarkedRun(1000, 4, 2, 2);
  // A copy of step 2, a copy with other statistics, and the missed step 3.
  for (const LoggedRun& late :
       {MarkedRun(2000, 2, 1, 1), MarkedRun(2000, 2, 1, 1, /*astray=*/true),
        MarkedRun(2000, 3, 1, 2)}) {
    EXPECT_THAT(MarksUsed({start, rest, late}),
                ElementsAre(101, 102, 104, 105));
  }
}

TEST(UsedStepsTest, AnOperatorsCloseDoesNotHideAnAbandonedStep) {
  LoggedRun first = MarkedRun(1000, 1, 3, 0);
  first.events.push_back({.time = 1500, .closes = true});
  EXPECT_THAT(MarksUsed({first, MarkedRun(2000, 4, 1, 2)}),
              ElementsAre(101, 102, 104));
}

TEST(UsedStepsTest, AProgramThatStartsAgainFollowsTheFirst) {
  EXPECT_THAT(MarksUsed({MarkedRun(2000, 1, 2, 55, /*astray=*/true),
                         MarkedRun(1000, 1, 3, 0)}),
              ElementsAre(101, 102, 103, 901, 902));
}

// Holds up the log's thread, as a disk that hangs would.
class StallingProducer final : public LogProducer {
 public:
  std::string stream() const override { return "stalling"; }
  StreamBounds BoundsOf(const api::ModelSettings& /*settings*/) const override {
    return {};
  }
  void Flush(Stepper& /*stepper*/, const Write& /*write*/) override {
    if (std::exchange(has_stalled_, true)) return;
    stalled.set_value();
    released.get_future().wait();
  }

  std::promise<void> stalled;
  std::promise<void> released;

 private:
  bool has_stalled_ = false;
};

class ExperienceTest : public testing::Test {
 protected:
  // Its action is the sum of all that it has been given.
  void AddSummingVersion(int size = 1) {
    const std::string description = absl::StrFormat(
        R"({"inputs": [{"name": "input", "shape": [%d]}],
            "states": [{"name": "sum", "shape": [%d], "next": "total"}],
            "layers": [{"type": "add", "name": "total", "inputs": ["input", "sum"]}]})",
        size, size);
    api::UploadCheckpointRequest header;
    header.set_model("m");
    header.set_sha256(Sha256Hex(description));
    header.mutable_settings()->set_record(true);
    api::UploadCheckpointResponse response;
    Must(AddVersion(catalog_, *devices_, header, description, {}, response,
                    [](Edit&) { return absl::OkStatus(); }));
  }

  Stepper& stepper() { return *Must(dispatcher_.Find("m")); }
  void Play(uint64_t steps, size_t size = 1) {
    for (uint64_t i = 0; i < steps; ++i) {
      Must(StepOn(stepper(), {{"r", std::vector<float>(size, 1), next_step_++}})
               ->status());
    }
  }
  Recording Read(ExperienceLog& log, const StepSelection& selection = {}) {
    MemoryBudget budget(1 << 30);
    MemoryBudget::Share share(budget);
    return Must(Recordings(log, catalog_, dispatcher_, *store_)
                    .Read("m", selection, share));
  }

  const std::unique_ptr<Store> store_ = Must(OpenSqliteStore(""));
  const std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  const Clock clock_{};
  Dispatcher dispatcher_{{.session_limit = {1000, 1 << 30}}, clock_};
  Catalog catalog_{
      {.max_model_bytes = 1 << 30}, *store_, *devices_, dispatcher_};
  StepStream steps_{Recorder::kStore};
  uint64_t next_step_ = 0;
};

TEST_F(ExperienceTest, ALogThatHangsHoldsUpNoStepAndNoChange) {
  AddSummingVersion();
  StallingProducer stalling;
  ExperienceLog log(catalog_, dispatcher_, *store_, {&stalling, &steps_});
  stalling.stalled.get_future().wait();
  Play(10);
  AddSummingVersion();
  stalling.released.set_value();
  EXPECT_EQ(Read(log).sessions.at(0).steps.size(), 10);
}

TEST_F(ExperienceTest, WhatFindsNoRoomIsCountedAndTheNextRunHasItsState) {
  constexpr int kSize = 1 << 20;
  constexpr int64_t kStepsThatFit = Recorder::kMaxBytes / (2 * kSize * 4);
  AddSummingVersion(kSize);
  Recorder& recorder = stepper().recorder();
  Play(kStepsThatFit + 3, kSize);
  EXPECT_EQ(recorder.TakeDropped(Recorder::kStore), 3);
  EXPECT_EQ(recorder.Take(Recorder::kStore)->steps.size(), kStepsThatFit);
  Play(1, kSize);
  EXPECT_EQ(recorder.Take(Recorder::kStore)->runs.at(0).head.state.at(0),
            kStepsThatFit + 3);
}

TEST_F(ExperienceTest, WithoutItsVersionACutBeginsAtAKeptState) {
  AddSummingVersion();
  Play(300);  // Before there is a log, so that no flush ends a run.
  ExperienceLog log(catalog_, dispatcher_, *store_, {&steps_});
  const StepSelection cut{.since = Read(log).sessions.at(0).steps.at(290).time};
  const auto starts_at = [&](uint64_t step) {
    const Recording recording = Read(log, cut);
    const std::vector<RecordedStep>& steps = recording.sessions.at(0).steps;
    EXPECT_EQ(steps.size(), 300 - step);
    EXPECT_THAT(steps.at(0).state, ElementsAre(step));
    EXPECT_EQ(recording.notices.size(), step == 290 ? 0 : 1);
  };
  starts_at(290);

  AddSummingVersion();
  api::UpdateModelResponse unused;
  Must(catalog_.Change("m", {}, unused, [](Edit& edit) {
    edit.state.versions.erase(1);
    return absl::OkStatus();
  }));
  starts_at(RunHead::kMaxSteps);
}

TEST_F(ExperienceTest, NoChangeToABlockGetsPastItsChecksumOrHarmsItsReader) {
  AddSummingVersion(3);
  Play(5, 3);
  const std::vector<float> values = {1, 2, 3};
  stepper().recorder().ObserveOutcomes({Outcome{.session = "r",
                                                .step = 4,
                                                .final_observation = values,
                                                .executed = values}});
  LogBlock block;
  steps_.Flush(stepper(), [&](const LogBlock& written) { block = written; });
  const std::string packed = Must(BlockPacker().Pack(block)).bytes;
  ASSERT_EQ(Must(UnpackBlock(packed)).bytes, block.bytes);
  for (size_t at = 0; at < packed.size(); ++at) {
    std::string changed = packed;
    changed[at] ^= 1;
    EXPECT_TRUE(absl::IsDataLoss(UnpackBlock(changed).status())) << at;
    EXPECT_TRUE(absl::IsDataLoss(UnpackBlock(packed.substr(0, at)).status()));
  }

  Random random(1, "blocks");
  const auto any = [](absl::string_view) { return true; };
  for (int trial = 0; trial < 5000; ++trial) {
    LogBlock changed = block;
    changed.bytes[random.Below(std::ssize(block.bytes))] =
        static_cast<char>(random.Below(256));
    const absl::Status status = DecodeSteps(changed, any).status();
    ASSERT_TRUE(status.ok() || absl::IsDataLoss(status)) << status;
  }
  block.summary.format = 99;
  EXPECT_THAT(DecodeSteps(block, any).status().message(),
              testing::HasSubstr("upgrade"));
}

TEST(DiskSegmentsTest, AQueryGetsOnlyItsOwnBlocksAlsoAfterARestart) {
  const TempDir directory;
  const std::string path = directory.path() + "/experience";
  const StreamKey key{"m.1", 0, "test"};
  BlockPacker packer;
  const auto writer = NewDiskSegments(path);
  for (uint32_t n = 0; n < 100; ++n) {
    const int64_t time = int64_t{10} * n;
    Must(writer->Append(key, {.max_bytes = 16'000},
                        {Must(packer.Pack({{1, time, time + 9, 1, {n % 2}},
                                           absl::StrCat(n)}))}));
  }
  const auto reader = NewDiskSegments(path);
  EXPECT_THAT(Must(reader->List()), ElementsAre(key));
  std::vector<std::string> found;
  Must(reader->Read(key, {509, 560, {0}}, [&](absl::string_view packed) {
    found.push_back(Must(UnpackBlock(packed)).bytes);
    return absl::OkStatus();
  }));
  EXPECT_THAT(found, ElementsAre("50", "52", "54"));
  Must(reader->Trim(key, {}));
  EXPECT_TRUE(std::filesystem::is_empty(path));
}

}  // namespace
}  // namespace reflexd
