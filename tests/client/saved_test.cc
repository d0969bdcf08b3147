#include "client/saved/rltools_sessions.h"
#include "core/base/file.h"
#include "core/base/random.h"
#include "core/base/sha256.h"
#include "tests/support/testing.h"

namespace reflexd::saved {
namespace {

using reflex::v1::ModelInfo;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;
using testing::SizeIs;

// From names and types. Each recurrent layer has a state of two values.
ModelInfo Model(
    const std::vector<std::pair<std::string, std::string>>& layers) {
  ModelInfo model;
  model.set_weights_digest("abc");
  for (const auto& [name, type] : layers) {
    auto& layer = *model.add_layers();
    layer.set_name(name);
    layer.set_type(type);
    if (type != "gru" && type != "lstm") continue;
    auto& state = *model.add_states();
    state.set_name(name + ".h");
    state.add_shape(2);
  }
  return model;
}

Sessions OneSession(const std::vector<float>& state) {
  Sessions sessions(1);
  sessions[0].set_session("røbot");
  sessions[0].set_weights_digest("abc");
  sessions[0].set_step(uint64_t{1} << 60);
  sessions[0].mutable_state()->Add(state.begin(), state.end());
  return sessions;
}

std::string H5pyState() {
  return Must(ReadFile(SourcePath("tests/client/data/state.h5"), 1 << 20));
}

TEST(SessionFile, KeepsItsLayout) {
  // One message of five bytes: session "a" and step 7.
  std::string bytes("reflexd-sessions\1\0\0\0\5\0\0\0\x0a\1a\x20\7", 29);
  bytes += Sha256Hex(bytes);
  const Sessions sessions = Must(ReadSessionFile(bytes));
  ASSERT_EQ(sessions.size(), 1);
  EXPECT_EQ(sessions[0].session(), "a");
  EXPECT_EQ(sessions[0].step(), 7);
  EXPECT_EQ(WriteSessionFile(sessions), bytes);
  EXPECT_THAT(Must(ReadSessionFile(WriteSessionFile({}))), IsEmpty());

  for (size_t i = 0; i < bytes.size(); ++i) {
    std::string damaged = bytes;
    damaged[i] ^= 1;
    EXPECT_FALSE(ReadSessionFile(damaged).ok()) << i;
    EXPECT_FALSE(ReadSessionFile(bytes.substr(0, i)).ok()) << i;
  }
  bytes[16] = 2;
  EXPECT_TRUE(IsInvalid(ReadSessionFile(bytes), {"version is 2", "newer"}));
}

TEST(RltoolsState, ReadsWhatH5pyWrote) {
  const RltoolsState state = Must(ReadRltoolsState(H5pyState()));
  EXPECT_THAT(state.steps, ElementsAre(5, 0, (uint64_t{1} << 40) + 1));
  ASSERT_THAT(
      state.layers,
      ElementsAre(Pair("layers/0", IsEmpty()), Pair("layers/1", SizeIs(48)),
                  Pair("layers/2", IsEmpty()), Pair("layers/3", IsEmpty())));
  EXPECT_EQ(state.layers.at("layers/1")[32], 0.5);
}

TEST(RltoolsState, SurvivesDamage) {
  const std::string bytes = H5pyState();
  EXPECT_TRUE(IsInvalid(ReadRltoolsState(bytes.substr(0, 3000)), {"damaged"}));
  Random random(3);
  int refused = 0;
  for (int round = 0; round < 50; ++round) {
    std::string damaged = bytes;
    for (int i = 0; i < 20; ++i) {
      damaged[random.Below(std::ssize(bytes))] =
          static_cast<char>(random.Next());
    }
    refused += !ReadRltoolsState(damaged).ok();
  }
  EXPECT_GT(refused, 10);
}

TEST(RltoolsSessions, FollowTheLayersOfAnImportedModel) {
  const ModelInfo model =
      Model({{"layers/0/input_layer", "combination"},
             {"layers/0/input_layer.activation", "activation"},
             {"layers/0/output_layer", "combination"},
             {"layers/1/layers/0", "gru"},
             {"layers/2", "gru"},
             {"td3_sampling", "bound"}});
  const Sessions sessions = OneSession({1, 2, 3, 4});
  const RltoolsState state = Must(ToRltools(sessions, model));
  EXPECT_THAT(state.layers,
              ElementsAre(Pair("layers/0", IsEmpty()),
                          Pair("layers/1/layers/0", ElementsAre(1, 2)),
                          Pair("layers/2", ElementsAre(3, 4)),
                          Pair("layers/3", IsEmpty())));
  EXPECT_THAT(state.steps, ElementsAre(sessions[0].step() + 1));
  EXPECT_TRUE(Must(ReadRltoolsState(Must(WriteRltoolsState(state)))) == state);
  EXPECT_EQ(WriteSessionFile(Must(FromRltools(state, model))),
            WriteSessionFile(sessions));
  EXPECT_TRUE(IsInvalid(FromRltools(state, Model({{"memory", "gru"}})),
                        {"layers/2 of size 2", "has layers/0 of size 2"}));
}

TEST(RltoolsSessions, NumberOtherModelsAsASequential) {
  const Sessions sessions = OneSession({1, 2});
  const ModelInfo model = Model({{"in", "combination"},
                                 {"relu", "activation"},
                                 {"memory", "gru"},
                                 {"out", "combination"}});
  EXPECT_THAT(Must(ToRltools(sessions, model)).layers,
              ElementsAre(Pair("layers/0", IsEmpty()),
                          Pair("layers/1", ElementsAre(1, 2)),
                          Pair("layers/2", IsEmpty())));
  EXPECT_TRUE(IsInvalid(ToRltools({}, model), {"no open sessions"}));
  EXPECT_TRUE(IsInvalid(ToRltools(sessions, Model({{"cell", "lstm"}})),
                        {"'cell.h'", "not a GRU"}));
  EXPECT_TRUE(IsInvalid(ToRltools(sessions, Model({{"in", "combination"}})),
                        {"no GRU"}));
}

}  // namespace
}  // namespace reflexd::saved
