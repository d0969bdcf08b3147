#pragma once

// What the tests of versions, statistics and restarts share.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/e2e/harness.h"
#include "tests/e2e/model_client.h"
#include "tests/support/graphs.h"
#include "tests/support/sanitizers.h"

namespace reflexd {

inline constexpr int64_t kFeatures = 3;
inline constexpr int64_t kActions = 2;

// A Standardize layer that has learned nothing, and then `layers`. By
// convention, tests upload the policy with seed n as version n.
Graph Policy(uint64_t seed,
             const std::vector<LayerSpec>& layers = {DenseLayer(8), GruLayer(8),
                                                     DenseLayer(kActions)},
             int64_t features = kFeatures);
std::string PolicyFile(uint64_t seed);
// A policy whose file has about this size.
std::string LargePolicyFile(uint64_t seed, int64_t bytes);

// The scalar reference's actions for one episode.
std::vector<float> ReferenceActions(const Graph& policy,
                                    const std::vector<float>& episode);

// RULE_POOLED by its definition, in long double: two passes over all groups.
class PooledRows {
 public:
  void Add(absl::Span<const float> rows);
  void Add(long double count, const std::vector<long double>& mean,
           const std::vector<long double>& variance);

  double count() const;
  std::vector<float> mean() const;
  std::vector<float> stddev() const;
  // Whether these are its count, and within a float's rounding its values.
  testing::AssertionResult Match(const api::Normalization& actual) const;
  // What a Standardize layer makes of `rows`.
  std::vector<float> Standardize(absl::Span<const float> rows) const;

 private:
  struct Group {
    long double count;
    std::vector<long double> mean;
    std::vector<long double> squares;  // Of deviations from that mean.
  };
  long double Mean(int64_t feature) const;

  std::vector<Group> groups_;
};

// A session with numbered steps and seeded observations.
class Robot {
 public:
  explicit Robot(std::string id) : id_(std::move(id)), random_(1, id_) {}

  // From now on, the server is expected to apply these statistics.
  void Expect(const PooledRows& statistics) { statistics_ = statistics; }

  // The number moves on only if the step ran.
  absl::StatusOr<api::EvaluateStepResponse> Step(
      const ModelClient& model, const std::string& fields = "");
  // Whether a step runs on `version`, with the reference's action for the whole
  // episode under Policy(seed). The seed is the version unless it is given.
  testing::AssertionResult StepsOn(const ModelClient& model, uint64_t version,
                                   const std::string& fields = "",
                                   uint64_t seed = 0);
  // Whether the last step that ran, sent again, gets the same reply.
  testing::AssertionResult Retries(const ModelClient& model) const;

  const api::EvaluateStepResponse& reply() const { return reply_; }
  // The field that sends the token of the last step.
  std::string Token() const;

 private:
  std::string id_;
  Random random_;
  PooledRows statistics_;
  uint64_t next_step_ = 0;
  std::vector<float> episode_;  // Standardized.
  api::EvaluateStepRequest request_;
  api::EvaluateStepResponse reply_;
};

inline constexpr char kReset[] = "resets: true";
std::string StateField(const std::string& token);
std::vector<std::string> RobotIds(int count);

template <typename Result>
testing::AssertionResult IsRefused(
    const Result& result, std::initializer_list<std::string> words = {}) {
  return IsError(StatusOf(result), absl::StatusCode::kFailedPrecondition,
                 words);
}
template <typename Result>
testing::AssertionResult IsNotFound(
    const Result& result, std::initializer_list<std::string> words = {}) {
  return IsError(StatusOf(result), absl::StatusCode::kNotFound, words);
}

// Servers that follow one another on one data directory, and their model "m".
class LifecycleTest : public testing::Test {
 protected:
  void Start(std::vector<std::string> flags = {},
             const std::vector<std::string>& environment = {});
  // Starts, and uploads versions 1 to `count`. The first stays active.
  void StartWithVersions(int count, const std::vector<std::string>& flags = {});
  void Stop(int signal);
  // With the same flags.
  void Restart(int signal);

  const ModelClient& model() const { return *model_; }
  std::vector<uint64_t> Versions() const;
  // As text, all that a refused change must leave as it was.
  std::string Snapshot() const;
  std::vector<float> Rows(int64_t count, float center = 0, float spread = 1);

  const TempDir data_;
  const TempDir files_;
  std::optional<Server> server_;
  Random random_{1};

 private:
  std::vector<std::string> flags_;
  std::vector<std::string> environment_;
  std::optional<ModelClient> model_;
};

}  // namespace reflexd
