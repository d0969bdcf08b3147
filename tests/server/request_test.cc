// What the server makes of flags, tensors and messages before any model runs.

#include <cstdlib>

#include "reflex/v1/inference.pb.h"
#include "server/app/flags.h"
#include "server/models/evaluation.h"
#include "server/transport/message_guard.h"
#include "tests/server/serving_rig.h"

namespace reflexd {
namespace {

using testing::ElementsAre;

absl::StatusOr<ServerOptions> Flags(std::vector<const char*> arguments) {
  arguments.insert(arguments.begin(), "reflexd");
  ASSIGN_OR_RETURN(auto parsed, ParseFlags(static_cast<int>(arguments.size()),
                                           arguments.data()));
  return std::get<ServerOptions>(std::move(parsed));
}

TEST(Flags, DefaultToLoopback) {
  const ServerOptions options = Must(Flags({}));
  EXPECT_EQ(options.listen->Text(), "127.0.0.1:50051");
  EXPECT_EQ(options.metrics_listen->Text(), "127.0.0.1:9464");
  EXPECT_EQ(options.session_ttl, std::chrono::minutes(10));
  EXPECT_EQ(options.drain, std::chrono::seconds(2));
  EXPECT_GE(options.threads, 1);
}

TEST(Flags, TakeValuesAsPeopleWriteThem) {
  const ServerOptions options = Must(Flags(
      {"--listen=[::1]:7", "--model", "a=runs/lr=0.1,b;[c].h5", "--model=b=x y",
       "--model-option", "b:precision=bf16,require-steps=true", "--session-ttl",
       "0", "--drain", "1m30s", "--threads", "2", "--threads", "3"}));
  EXPECT_EQ(options.listen->host, "::1");
  EXPECT_EQ(options.models.at("a").file, "runs/lr=0.1,b;[c].h5");
  EXPECT_EQ(options.models.at("b").file, "x y");
  EXPECT_EQ(options.models.at("b").settings.precision(), "bf16");
  EXPECT_EQ(options.session_ttl, Duration::zero());
  EXPECT_EQ(options.drain, std::chrono::seconds(90));
  EXPECT_EQ(options.threads, 3);
}

TEST(Flags, TakeUnitsInSettingsOfSizeAndTime) {
  const ServerOptions options = Must(Flags(
      {"--model-option",
       "a:record=on,record-max-bytes=2GiB,record-max-seconds=1h",
       "--model-option", "b:record-max-bytes=2000000,record-max-seconds=1ms"}));
  const auto& a = options.models.at("a").settings;
  const auto& b = options.models.at("b").settings;
  EXPECT_TRUE(a.record());
  EXPECT_EQ(a.record_max_bytes(), uint64_t{2} << 30);
  EXPECT_EQ(a.record_max_seconds(), 3600);
  EXPECT_EQ(b.record_max_bytes(), 2'000'000);
  EXPECT_EQ(b.record_max_seconds(), 1);  // Zero would mean a week.
  EXPECT_TRUE(IsInvalid(Flags({"--model-option", "a:record-max-bytes=2GB"}),
                        {"record-max-bytes", "2GiB"}));
}

TEST(Flags, WithAnEmptyValueLeaveTheNextOneAlone) {
  const ServerOptions options =
      Must(Flags({"--data-dir=", "--threads=3", "--tokens="}));
  EXPECT_EQ(options.data_dir, "./reflexd-data");
  EXPECT_EQ(options.threads, 3);
}

TEST(Flags, WinOverTheEnvironment) {
  setenv("REFLEXD_MAX_SESSIONS", "many", 1);
  EXPECT_TRUE(IsInvalid(Flags({}), {"REFLEXD_MAX_SESSIONS", "'many'"}));
  EXPECT_EQ(Must(Flags({"--max-sessions", "7"})).session_limit.sessions, 7);
  unsetenv("REFLEXD_MAX_SESSIONS");
}

TEST(Flags, AreRefusedWithTheRemedy) {
  EXPECT_TRUE(IsInvalid(Flags({"--model", "policy.h5"}), {"NAME=FILE"}));
  EXPECT_TRUE(IsInvalid(Flags({"--model", "../x=f"}), {"'../x'", "letters"}));
  EXPECT_TRUE(
      IsInvalid(Flags({"--model", "a=f", "--model", "a=g"}), {"twice"}));
  EXPECT_TRUE(
      IsInvalid(Flags({"--model", "a=f", "--model-option", "a:speed=9"}),
                {"'speed=9'", "keep-versions"}));
  EXPECT_TRUE(IsInvalid(Flags({"--model-option", "a:keep-versions=-1"}),
                        {"keep-versions", "'-1'"}));
  EXPECT_TRUE(
      IsInvalid(Flags({"--max-upload-bytes", "3GiB"}), {"at most 2.0 GiB"}));
  EXPECT_TRUE(IsInvalid(Flags({"--listen", "50051"}), {"HOST:PORT"}));
  EXPECT_TRUE(IsInvalid(Flags({"--listen", "localhost:70000"}), {"HOST:PORT"}));
  EXPECT_TRUE(IsInvalid(Flags({"--device", "tpu"}), {"auto, cpu, cuda"}));
  EXPECT_TRUE(IsInvalid(Flags({"--drain", "inf"}), {"duration"}));
  EXPECT_TRUE(IsInvalid(Flags({"--threads=-1"}), {"0 to 1024"}));
  EXPECT_TRUE(IsInvalid(Flags({"--lisen", "x"}), {"--lisen", "--help"}));
}

class InputsTest : public testing::Test {
 protected:
  InputsTest() {
    GraphBuilder builder;
    Must(builder.AddOutput("out", Must(builder.AddInput("image", {2, 3}))));
    Must(builder.AddInput("command", {1}));
    snapshot_.active =
        Must(Version::Load(Must(std::move(builder).Build()), *devices_, {}));
  }

  absl::StatusOr<Shape> Leading(const Shape& image, size_t image_values,
                                const Shape& command, size_t command_values,
                                const char* command_name = "command") {
    const std::vector<float> zeros(100);
    ASSIGN_OR_RETURN(
        const Evaluation evaluation,
        Evaluation::Prepare(
            snapshot_, 0,
            {{command_name, command, {zeros.data(), command_values}},
             {"image", image, {zeros.data(), image_values}}}));
    return evaluation.leading_axes();
  }

  std::unique_ptr<Devices> devices_ =
      Must(Devices::Open(DeviceChoice::kCpu, 1));
  ModelSnapshot snapshot_{.name = "m"};
};

TEST_F(InputsTest, LeadingAxesFollowFromShapesOrCounts) {
  EXPECT_THAT(Must(Leading({}, 24, {}, 4)), ElementsAre(4));
  EXPECT_THAT(Must(Leading({2, 3}, 6, {1}, 1)), ElementsAre(1));
  EXPECT_THAT(Must(Leading({2, 2, 2, 3}, 24, {}, 4)), ElementsAre(2, 2));
  EXPECT_THAT(Must(Leading({}, 24, {4, 1, 1}, 4)), ElementsAre(4, 1));
}

TEST_F(InputsTest, MismatchesNameThePort) {
  constexpr int64_t kHuge = int64_t{1} << 62;
  EXPECT_TRUE(IsInvalid(Leading({}, 7, {}, 1), {"'image'", "6 values a row"}));
  EXPECT_TRUE(IsInvalid(Leading({}, 0, {}, 0), {"got 0"}));
  EXPECT_TRUE(IsInvalid(Leading({1, 3, 2}, 6, {}, 1), {"[2, 3]", "[1, 3, 2]"}));
  EXPECT_TRUE(IsInvalid(Leading({2, 2, 3}, 6, {}, 1), {"does not fit"}));
  EXPECT_TRUE(IsInvalid(Leading({-1, -1, 2, 3}, 6, {}, 1), {"does not fit"}));
  EXPECT_TRUE(
      IsInvalid(Leading({kHuge + 1, 4, 2, 3}, 24, {}, 4), {"does not fit"}));
  EXPECT_TRUE(IsInvalid(Leading({}, 12, {}, 1), {"leading axes"}));
  EXPECT_TRUE(
      IsInvalid(Leading({1, 4, 2, 3}, 24, {4, 1, 1}, 4), {"leading axes"}));
  EXPECT_TRUE(
      IsInvalid(Leading({}, 6, {}, 1, ""), {"'image' [2, 3], 'command' [1]"}));
  EXPECT_TRUE(IsInvalid(Leading({}, 6, {}, 6, "image"), {"twice"}));
}

TEST(ReplySize, IsLimited) {
  EXPECT_OK(CheckReplySize(1024, 65'536));
  EXPECT_TRUE(IsError(CheckReplySize(1025, 65'536),
                      absl::StatusCode::kResourceExhausted, {"at most 1024"}));
}

TEST(MessageGuard, CountsIntegersButNotFloats) {
  const auto check = [](const reflex::v1::EvaluateStepRequest& request) {
    return CheckElementCount(*request.GetDescriptor(),
                             request.SerializeAsString());
  };
  reflex::v1::EvaluateStepRequest request;
  request.add_inputs()->mutable_values()->Resize(2 * kMaxMessageElements, 0);
  EXPECT_OK(check(request));
  request.mutable_inputs(0)->mutable_shape()->Resize(kMaxMessageElements, 1);
  EXPECT_TRUE(IsError(check(request), absl::StatusCode::kResourceExhausted));
}

TEST(MessageGuard, PassesNothingCutShort) {
  reflex::v1::EvaluateStepRequest request;
  request.add_inputs()->mutable_values()->Resize(600'000, 1);
  const std::string bytes = request.SerializeAsString();
  EXPECT_TRUE(IsInvalid(
      CheckElementCount(*request.GetDescriptor(), bytes.substr(0, 2'000'000)),
      {"not a valid"}));
  EXPECT_TRUE(IsInvalid(
      CheckElementCount(*request.GetDescriptor(), std::string(2'000'000, '\0')),
      {"not a valid"}));
}

}  // namespace
}  // namespace reflexd
