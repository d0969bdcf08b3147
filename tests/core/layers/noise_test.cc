// Keyed noise, and the distributions that layers make of it. All keys are
// fixed, and each margin is about five standard errors.

#include <cmath>
#include <numbers>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "core/base/sha256.h"
#include "core/cpu/cpu_backend.h"
#include "core/exports/export.h"
#include "core/formats/json.h"
#include "core/ops/keyed_noise.h"
#include "core/train/backprop.h"
#include "tests/support/samples.h"
#include "tests/support/testing.h"

namespace reflexd {
namespace {

using ops::NoiseKind;

std::vector<float> Drawn(NoiseKind kind, size_t count,
                         uint64_t step_key = ops::StepKey(7, "robot-1", 3),
                         absl::string_view layer = "sample") {
  std::vector<float> values(count);
  ops::DrawNoise(kind, step_key, ops::NoiseStream(layer),
                 absl::MakeSpan(values));
  return values;
}

// Recordings and logs hold keys, so these numbers may never change. A Python
// script that shares no code with the product computed them.
TEST(KeyedNoise, IsTheSameInEveryRelease) {
  EXPECT_EQ(ops::StepKey(0, "", 0), 0x238275bc38fcbe91);
  EXPECT_EQ(ops::StepKey(7, "robot-1", 3), 0x240b6ca67409dc41);
  EXPECT_EQ(ops::StepKey(~uint64_t{0}, "rôbot", ~uint64_t{0}),
            0xe54aa83fca6e2731);
  EXPECT_EQ(ops::NoiseStream("sample"), 0x948c72fa44383af1);
  EXPECT_TRUE(SameBits(Drawn(NoiseKind::kUniform, 3),
                       {0.86676544F, 0.39735204F, 0.268853724F}));
  EXPECT_TRUE(SameBits(Drawn(NoiseKind::kGumbel, 3),
                       {1.94500244F, 0.0801990256F, -0.272762179F}));
  EXPECT_TRUE(SameBits(Drawn(NoiseKind::kNormal, 3),
                       {-0.427344799F, 0.321481228F, -0.214333326F}));
}

// A change to the series would show in only a few of the last bits.
TEST(KeyedNoise, KeepsEveryBitOfALongDraw) {
  std::string bytes;
  for (const NoiseKind kind : {NoiseKind::kNormal, NoiseKind::kGumbel}) {
    const std::vector<float> values = Drawn(kind, 100'000);
    bytes.append(reinterpret_cast<const char*>(values.data()),
                 values.size() * sizeof(float));
  }
  EXPECT_EQ(Sha256Hex(bytes).substr(0, 16), "9a2e38749841e62d");
}

TEST(KeyedNoise, AgreesWithTheCLibrary) {
  const std::vector<float> units = Drawn(NoiseKind::kUniform, 100'000);
  std::vector<float> normal;
  std::vector<float> gumbel;
  for (size_t i = 0; i < units.size(); ++i) {
    const double radius = std::sqrt(-2 * std::log(double{units[i - i % 2]}));
    const double angle = 2 * std::numbers::pi * units[i - i % 2 + 1];
    normal.push_back(static_cast<float>(
        radius * (i % 2 ? std::sin(angle) : std::cos(angle))));
    gumbel.push_back(
        static_cast<float>(-std::log(-std::log(double{units[i]}))));
  }
  EXPECT_TRUE(
      AllNear(Drawn(NoiseKind::kNormal, units.size()), normal, 1e-9, 2e-7));
  EXPECT_TRUE(
      AllNear(Drawn(NoiseKind::kGumbel, units.size()), gumbel, 1e-9, 2e-7));
}

TEST(KeyedNoise, HasTheMomentsOfItsDistribution) {
  const std::vector<float> normal = Drawn(NoiseKind::kNormal, 100'000);
  EXPECT_TRUE(HasMoments(normal, 0, 1));
  const auto far =
      std::ranges::count_if(normal, [](float x) { return std::abs(x) > 3; });
  EXPECT_NEAR(far, 270, 80);
  EXPECT_TRUE(HasMoments(Drawn(NoiseKind::kUniform, 100'000), 0.5,
                         std::sqrt(1.0 / 12)));
  EXPECT_TRUE(HasMoments(Drawn(NoiseKind::kGumbel, 100'000),
                         std::numbers::egamma,
                         std::numbers::pi / std::sqrt(6)));
}

TEST(KeyedNoise, NeighboursInAnyDirectionAreIndependent) {
  constexpr int kCount = 20'000;
  const auto first = [](uint64_t key, int session, uint64_t step, int layer) {
    return Drawn(NoiseKind::kNormal, 1,
                 ops::StepKey(key, absl::StrCat("robot-", session), step),
                 absl::StrCat("noise_", layer))[0];
  };
  std::map<std::string, std::vector<float>> series;
  for (int i = 0; i < kCount; ++i) {
    series["keys"].push_back(first(i, 0, 0, 0));
    series["sessions"].push_back(first(0, i, 0, 0));
    series["steps"].push_back(first(0, 0, i, 0));
    series["layers"].push_back(first(0, 0, 0, i));
    series["keys with steps"].push_back(first(i, 0, i, 0));
  }
  series["elements"] = Drawn(NoiseKind::kNormal, kCount);
  for (const auto& [name, values] : series) {
    SCOPED_TRACE(name);
    EXPECT_TRUE(HasMoments(values, 0, 1));
    for (const int lag : {1, 2, 10})
      EXPECT_TRUE(AreUncorrelated({values.data(), values.size() - lag},
                                  {&values[lag], values.size() - lag}));
    for (const auto& [other, others] : series) {
      EXPECT_TRUE(other == name || AreUncorrelated(values, others)) << other;
    }
  }
}

Graph Sampling(int features, const std::string& layers) {
  return Must(
             ReadJson(absl::StrFormat(
                 R"({"seed": 1, "inputs": [{"name": "x", "shape": [%d]}], "layers": [%s]})",
                 features, layers)))
      .graph;
}

TEST(SampleLayer, AGaussianHasItsMeansAndStddevs) {
  const Samples samples = SamplesOf(
      Sampling(
          2,
          R"({"type": "sample", "distribution": "gaussian", "parameters": {"log_stddev": [-1, 3]}})"),
      {4, -2}, Acting::kExploring);
  EXPECT_TRUE(HasMoments(samples[0], 4, std::exp(-1)));
  EXPECT_TRUE(HasMoments(samples[1], -2, std::exp(3)));
  EXPECT_TRUE(AreUncorrelated(samples[0], samples[1]));
}

TEST(SampleLayer, AComputedStddevIsLimited) {
  const Samples samples = SamplesOf(
      Sampling(
          2,
          R"({"type": "sample", "distribution": "gaussian", "inputs": ["x", "x"]})"),
      {-1, 30}, Acting::kExploring);
  EXPECT_TRUE(HasMoments(samples[0], -1, std::exp(-1)));
  EXPECT_TRUE(HasMoments(samples[1], 30, std::exp(2)));
}

TEST(SampleLayer, RltoolsHeadSquashesAGaussian) {
  const Samples samples =
      SamplesOf(Sampling(4, R"({"type": "sample_and_squash"})"),
                {0.5, -1, -1, -2}, Acting::kExploring);
  EXPECT_TRUE(HasMoments(Unsquashed(samples[0]), 0.5, std::exp(-1)));
  EXPECT_TRUE(HasMoments(Unsquashed(samples[1]), -1, std::exp(-2)));
}

TEST(SampleLayer, EachGroupOfLogitsGivesItsOwnChoice) {
  const Samples samples = SamplesOf(
      Sampling(
          5,
          R"({"type": "sample", "distribution": "categorical", "choices": [2, 3]})"),
      {std::log(3.0F), std::log(7.0F), 50, -1e9, 50 + std::log(4.0F)},
      Acting::kExploring);
  EXPECT_TRUE(HasFrequencies(samples[0], {0.3, 0.7}));
  EXPECT_TRUE(HasFrequencies(samples[1], {0.2, 0, 0.8}));
  EXPECT_TRUE(AreUncorrelated(samples[0], samples[1]));
}

TEST(NoiseLayer, OneThatAlwaysDrawsIsNeitherTrainedNorExported) {
  const Graph graph =
      Sampling(2, R"({"type": "dense", "name": "mean", "out": 2},
      {"type": "noise", "name": "z", "inputs": [], "shape": [2], "distribution": "normal", "always": true},
      {"type": "add", "inputs": ["mean", "z"]})");
  EXPECT_TRUE(IsInvalid(
      Backprop::Create(*Must(NewCpuBackend()), graph, {.capacity = 1}),
      {"'z'", "noise as an input"}));
  for (const ExportFormat format :
       {ExportFormat::kOnnx, ExportFormat::kCpp, ExportFormat::kRltools}) {
    EXPECT_TRUE(IsError(Export(graph, std::nullopt, {format}).status(),
                        absl::StatusCode::kFailedPrecondition,
                        {"'z'", "noise as an input"}));
  }
}

TEST(SampleLayer, RltoolsGetsThePlainPolicy) {
  for (const std::string distribution : {"gaussian", "squashed_gaussian"}) {
    const Graph graph = Sampling(
        2,
        R"({"type": "dense", "out": 2}, {"type": "sample", "distribution": ")" +
            distribution + "\"}");
    const Exported file =
        Must(Export(graph, std::nullopt, {ExportFormat::kRltools}));
    EXPECT_TRUE(
        AllNear(PlainResultOf(Must(ParseCheckpoint(file.bytes)).graph, {1, 2}),
                PlainResultOf(graph, {1, 2}), 1e-6));
  }
}

}  // namespace
}  // namespace reflexd
