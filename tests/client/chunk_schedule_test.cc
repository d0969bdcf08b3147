#include "client/cpp/chunk_schedule.h"

#include <google/protobuf/util/json_util.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "client/cpp/input_history.h"
#include "tests/support/testing.h"

namespace reflexd::client {
namespace {

absl::Status ErrorNamed(const std::string& name) {
  auto code = absl::StatusCode::kUnauthenticated;
  while (code != absl::StatusCode::kOk &&
         absl::StatusCodeToString(code) != name)
    code = static_cast<absl::StatusCode>(static_cast<int>(code) - 1);
  return {code, "from the rules"};
}

Chunk ChunkOfRule(const nlohmann::json& rule, const nlohmann::json& event) {
  nlohmann::json terms = rule.value("terms", nlohmann::json::object());
  if (event.size() > 3) terms.update(event[3]);
  Chunk chunk{.actions = event[2].get<std::vector<float>>(),
              .version = terms.value("version", 1U)};
  terms.erase("version");
  EXPECT_TRUE(
      google::protobuf::util::JsonStringToMessage(terms.dump(), &chunk.terms)
          .ok());
  return chunk;
}

// The action, or the name of the error's code.
nlohmann::json Given(const absl::StatusOr<absl::Span<const float>>& action) {
  if (action.ok()) return action->front();
  return absl::StatusCodeToString(action.status().code());
}

void FollowRule(const nlohmann::json& rule) {
  ChunkSchedule schedule(
      rule.contains("rate") ? std::nullopt : std::optional(1.0),
      rule.value("blend", true), rule.value("history", 0));
  for (const nlohmann::json& event : rule["events"]) {
    SCOPED_TRACE(event.dump());
    const std::string kind = event[0];
    if (kind == "reply") {
      schedule.Accept(ChunkOfRule(rule, event), event[1]);
    } else if (kind == "fail") {
      schedule.Fail(ErrorNamed(event[1]));
    } else if (kind == "gives") {
      EXPECT_EQ(Given(schedule.Action()), event[1]);
    } else if (const auto ticks = schedule.Advance(event[1]); !ticks.ok()) {
      EXPECT_EQ(Given(ticks.status()), event[2]);
    } else {
      const bool asks = schedule.WantsChunk();
      ASSERT_EQ(asks, kind == "ask" || event.size() > 3);
      ASSERT_EQ(asks && schedule.waits(), kind == "ask");
      if (asks) schedule.Ask(event[1]);
      if (kind == "ask") continue;
      EXPECT_EQ(Given(schedule.Action()), event[2]);
    }
  }
}

TEST(ChunkSchedule, FollowsTheRulesOfEveryClient) {
  const nlohmann::json rules = nlohmann::json::parse(
      std::ifstream(SourcePath("tests/data/chunk_rules.json")));
  ASSERT_FALSE(rules["cases"].empty());
  for (const auto& each : rules["cases"].items()) {
    SCOPED_TRACE(each.key());
    FollowRule(each.value());
  }
}

// The policy's action is the time that it is planned for, in ticks.
TEST(ChunkSchedule, NoTickOfAMinuteLacksItsActionOrIsMoreThanOneOff) {
  constexpr double kRate = 50;
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    std::uniform_real_distribution<double> delay(0.05, 0.15);
    std::uniform_real_distribution<double> lateness(0, 0.4 / kRate);
    const int horizon = std::array{20, 32, 100}[seed % 3];
    const auto planned_at = [horizon](double time) {
      Chunk chunk;
      for (int i = 0; i < horizon; ++i)
        chunk.actions.push_back(static_cast<float>(time * kRate + i));
      return chunk;
    };
    ChunkSchedule schedule(kRate, seed % 2 == 0, 0);
    const double first_asked = -delay(random);
    ASSERT_OK(schedule.Advance(first_asked));
    schedule.Ask(first_asked);
    schedule.Accept(planned_at(0), 0);

    double asked = 0;
    double arrives = INFINITY;
    for (int tick = 0; tick < 60 * kRate; ++tick) {
      const double now = tick / kRate + lateness(random);
      if (arrives <= now)
        schedule.Accept(planned_at(asked), std::exchange(arrives, INFINITY));
      ASSERT_OK(schedule.Advance(now));
      if (schedule.WantsChunk()) {
        schedule.Ask(asked = now);
        arrives = now + delay(random);
      }
      const auto action = schedule.Action();
      ASSERT_OK(action);
      ASSERT_NEAR(action->front(), now * kRate, 1);
    }
  }
}

TEST(InputHistory, JoinsTheTicksOfEachInputByName) {
  InputHistory history(3);
  std::vector<float> state = {1};
  std::vector<uint8_t> pixels = {10, 11};
  history.Add(
      {{.name = "state", .values = state}, {.name = "top", .bytes = pixels}},
      3);
  state[0] = 2;
  pixels[0] = 20;
  history.Add(
      {{.name = "top", .bytes = pixels}, {.name = "state", .values = state}},
      1);
  const KeptInputs joined = Must(history.Join());
  EXPECT_THAT(joined[0].bytes, testing::ElementsAre(10, 11, 10, 11, 20, 11));
  EXPECT_THAT(joined[1].values, testing::ElementsAre(1, 1, 2));

  history.Add({{.name = "wrist", .bytes = pixels}}, 0);
  EXPECT_TRUE(IsInvalid(history.Join(), {"'wrist'", "tick to tick"}));
}

TEST(InputHistory, KeepsAShapeForTheServerToCheckAndRefusesUnlikeTicks) {
  const std::vector<uint8_t> pixels(6);
  const Input first = {.bytes = pixels, .shape = {3, 1, 2}};
  InputHistory history(2);
  history.Add({first}, 2);
  EXPECT_THAT(Must(history.Join())[0].shape, testing::ElementsAre(2, 3, 1, 2));

  std::vector<Input> others(3, first);
  others[0].shape = {1, 2, 3};
  others[1].frames.bgr = true;
  others[2].frames.range = PixelRange{0, 1};
  for (const Input& other : others) {
    history.Add({first}, 1);
    history.Add({other}, 1);
    EXPECT_TRUE(IsInvalid(history.Join(), {"tick to tick"}));
  }
}

}  // namespace
}  // namespace reflexd::client
