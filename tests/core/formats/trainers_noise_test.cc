// tests/python/convert holds this to the trainers' own samples.

#include "core/formats/trainers_noise.h"

#include <cmath>

#include "absl/strings/escaping.h"
#include "core/formats/checkpoint.h"
#include "tests/core/formats/onnx_file.h"
#include "tests/support/samples.h"

namespace reflexd {
namespace {

// Its means are its inputs.
Graph Converted(const std::string& head,
                const std::map<std::string, std::string>& metadata) {
  return Must(ParseCheckpoint(
                  OnnxFile("(float[N,2] x) => (float action) <float[2,2] w = "
                           "{1, 0, 0, 1}, float low = {-1}, float high = {1}, "
                           "float[2] scale = {10, 20}> { mean = MatMul(x, w) " +
                               head + "}",
                           17, metadata)))
      .graph;
}

TEST(TrainersNoise, ComesBeforeTheClipAndTheRescaling) {
  const Graph plain = Converted(
      "c = Clip(mean, low, high) action = Mul(c, scale)",
      {{"reflexd.noise",
        R"({"distribution": "gaussian", "std": [0.1, 0.5], "rescaled": true})"}});
  const Graph noisy = Must(WithTrainersNoise(plain));
  EXPECT_EQ(PlainResultOf(noisy, {0.25, 1.5}),
            PlainResultOf(plain, {0.25, 1.5}));
  Samples samples = SamplesOf(noisy, {0.25, 1.5}, Acting::kExploring);
  EXPECT_TRUE(HasMoments(samples[0], 2.5, 1));
  for (float& action : samples[1]) action = action == 20 ? 1 : 0;
  EXPECT_TRUE(HasFrequencies(samples[1], {0.1587, 0.8413}));
  EXPECT_EQ(Must(WithTrainersNoise(noisy)).nodes().size(),
            noisy.nodes().size());
}

TEST(TrainersNoise, FitsMeansWithAnAxisOfOne) {
  const std::string network = absl::Base64Escape(
      OnnxFile("(float[N,2] features) => (float std) { std = Exp(features) }"));
  const auto converted =
      [](const std::map<std::string, std::string>& metadata) {
        return Must(WithTrainersNoise(
            Must(ParseCheckpoint(
                     OnnxFile("(float[N,1,2] x) => (float action) <float[2,2] "
                              "w = {2, 0, 0, 2}> { action = MatMul(x, w) }",
                              17, metadata)))
                .graph));
      };
  const Graph fixed = converted(
      {{"reflexd.noise", R"({"distribution": "gaussian", "std": [1, 3]})"}});
  EXPECT_TRUE(
      HasMoments(SamplesOf(fixed, {1, -1}, Acting::kExploring)[1], -2, 3));
  const Graph computed =
      converted({{"reflexd.noise", R"({"distribution": "gaussian"})"},
                 {"reflexd.attachment.noise", network}});
  EXPECT_TRUE(HasMoments(SamplesOf(computed, {1, -1}, Acting::kExploring)[1],
                         -2, std::exp(-1)));
}

TEST(TrainersNoise, WhatCannotBeSampledIsRefusedWithItsCause) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"distribution": "beta"})", "'beta'"},
      {R"({"distribution": "gaussian"})", "could not keep its stddev"},
      {R"({"distribution": "gaussian", "std": [1, 2, 3]})",
       "3 stddevs for 2 actions"},
      {R"({"distribution": "gaussian", "std": [1], "rescaled": true})",
       "not limited"},
      {R"({"distribution": "squashed_gaussian", "std": [1]})", "squashed"},
      {R"({"distribution": "categorical", "choices": [2]})", "logits"},
      {"[]", "distribution"},
      {"{", "reflexd.noise"}};
  for (const auto& [noise, cause] : cases) {
    EXPECT_TRUE(
        IsInvalid(WithTrainersNoise(Converted("action = Identity(mean)",
                                              {{"reflexd.noise", noise}})),
                  {cause}))
        << noise;
  }
}

TEST(AttachedCritic, IsAModelOfItsOwn) {
  const auto attached = [](const std::map<std::string, std::string>& metadata) {
    return AttachedCritic(Converted("action = Identity(mean)", metadata));
  };
  const std::string critic =
      absl::Base64Escape(OnnxFile("(float[N,3] x) => (float value) <float[3,1] "
                                  "w = {1, 2, 3}> { value = MatMul(x, w) }"));
  const std::optional<Graph> graph =
      Must(attached({{"reflexd.attachment.critic", critic}}));
  ASSERT_TRUE(graph.has_value());
  EXPECT_THAT(PlainResultOf(*graph, {1, 10, 100}), testing::ElementsAre(321));
  EXPECT_FALSE(Must(attached({})).has_value());
  EXPECT_TRUE(IsInvalid(attached({{"reflexd.attachment.critic", "AAAA"}}),
                        {"convert the policy again"}));
}

}  // namespace
}  // namespace reflexd
