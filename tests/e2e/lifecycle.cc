#include "tests/e2e/lifecycle.h"

#include <cmath>
#include <csignal>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "core/formats/native.h"
#include "core/layers/standardize.h"

namespace reflexd {

using testing::AssertionFailure;
using testing::AssertionResult;

Graph Policy(uint64_t seed, const std::vector<LayerSpec>& layers,
             int64_t features) {
  Random random(seed);
  GraphBuilder builder;
  ValueId value = Must(builder.AddInput("input", {features}));
  value = Must(builder.AddNode({.name = "norm",
                                .layer = std::make_shared<Standardize>(),
                                .inputs = {value},
                                .initializer = Initializer()}));
  for (size_t i = 0; i < layers.size(); ++i) {
    value = AddRandomNode(builder, absl::StrCat("layer", i), layers[i], value,
                          random);
  }
  Must(builder.AddOutput("output", value));
  return Must(std::move(builder).Build());
}

std::string PolicyFile(uint64_t seed) { return WriteNative(Policy(seed)); }

std::string LargePolicyFile(uint64_t seed, int64_t bytes) {
  const auto width = static_cast<int64_t>(std::sqrt(bytes / 4));
  return WriteNative(Policy(
      seed, {DenseLayer(width), DenseLayer(width), DenseLayer(kActions)}));
}

std::vector<float> ReferenceActions(const Graph& policy,
                                    const std::vector<float>& episode) {
  const int64_t steps = std::ssize(episode) / kFeatures;
  return RunReference(policy, {{{steps, 1, kFeatures}, episode}})[0].values;
}

void PooledRows::Add(absl::Span<const float> rows) {
  for (; !rows.empty(); rows.remove_prefix(kFeatures)) {
    Add(1, {rows.begin(), rows.begin() + kFeatures},
        std::vector<long double>(kFeatures));
  }
}

void PooledRows::Add(long double count, const std::vector<long double>& mean,
                     const std::vector<long double>& variance) {
  groups_.push_back({count, mean, variance});
  for (long double& squares : groups_.back().squares) squares *= count - 1;
}

double PooledRows::count() const {
  long double count = 0;
  for (const Group& group : groups_) count += group.count;
  return static_cast<double>(count);
}

long double PooledRows::Mean(int64_t feature) const {
  // Offsets from the first group keep a constant feature exact.
  const long double origin = groups_[0].mean[feature];
  long double sum = 0;
  for (const Group& group : groups_) {
    sum += group.count * (group.mean[feature] - origin);
  }
  return origin + sum / count();
}

std::vector<float> PooledRows::mean() const {
  std::vector<float> mean(kFeatures, 0);
  for (int64_t i = 0; i < kFeatures && !groups_.empty(); ++i) {
    mean[i] = static_cast<float>(Mean(i));
  }
  return mean;
}

std::vector<float> PooledRows::stddev() const {
  std::vector<float> stddev(kFeatures, 1);
  for (int64_t i = 0; i < kFeatures && !groups_.empty(); ++i) {
    const long double mean = Mean(i);
    long double squares = 0;
    for (const Group& group : groups_) {
      const long double offset = group.mean[i] - mean;
      squares += group.squares[i] + group.count * offset * offset;
    }
    stddev[i] = static_cast<float>(std::sqrt(squares / (count() - 1)));
  }
  return stddev;
}

AssertionResult PooledRows::Match(const api::Normalization& actual) const {
  if (actual.count() != count()) {
    return AssertionFailure()
           << "count " << actual.count() << " for " << count();
  }
  AssertionResult means = AllNear(actual.mean(), mean(), 1e-12, 2e-7);
  if (!means) return means << " in the mean";
  return AllNear(actual.stddev(), stddev(), 0, 2e-7) << " in the stddev";
}

std::vector<float> PooledRows::Standardize(absl::Span<const float> rows) const {
  const std::vector<float> center = mean();
  const std::vector<float> scale = stddev();
  std::vector<float> result(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    result[i] = rows[i] - center[i % kFeatures];
    if (scale[i % kFeatures] != 0) result[i] /= scale[i % kFeatures];
  }
  return result;
}

absl::StatusOr<api::EvaluateStepResponse> Robot::Step(
    const ModelClient& model, const std::string& fields) {
  const std::vector<float> observation =
      RandomTensor({kFeatures}, random_, 2).values;
  auto request = model.StepRequest({id_}, observation, fields);
  request.add_steps(next_step_);
  request.set_return_states(true);
  ASSIGN_OR_RETURN(reply_, model.connection().Step(request));
  request_ = std::move(request);
  if (next_step_++ == 0 || !request_.resets().empty()) episode_.clear();
  for (const float x : statistics_.Standardize(observation)) {
    episode_.push_back(x);
  }
  return reply_;
}

AssertionResult Robot::StepsOn(const ModelClient& model, uint64_t version,
                               const std::string& fields, uint64_t seed) {
  if (const absl::Status status = Step(model, fields).status(); !status.ok()) {
    return AssertionFailure() << status;
  }
  if (reply_.versions(0) != version) {
    return AssertionFailure() << "it ran on version " << reply_.versions(0);
  }
  const std::vector<float> expected =
      ReferenceActions(Policy(seed != 0 ? seed : version), episode_);
  return AllNear(reply_.outputs(0).values(),
                 absl::MakeSpan(expected).last(kActions), 1e-5);
}

AssertionResult Robot::Retries(const ModelClient& model) const {
  const auto again = model.connection().Step(request_);
  if (!again.ok()) return AssertionFailure() << again.status();
  if (again->SerializeAsString() == reply_.SerializeAsString()) {
    return testing::AssertionSuccess();
  }
  return AssertionFailure() << again->DebugString() << "instead of\n"
                            << reply_.DebugString();
}

std::string Robot::Token() const { return StateField(reply_.states(0)); }

std::string StateField(const std::string& token) {
  return absl::StrCat("states: '", absl::CEscape(token), "' ");
}

std::vector<std::string> RobotIds(int count) {
  std::vector<std::string> ids(count);
  for (int i = 0; i < count; ++i) ids[i] = absl::StrCat("robot-", i);
  return ids;
}

void LifecycleTest::Start(std::vector<std::string> flags,
                          const std::vector<std::string>& environment) {
  flags_ = flags;
  environment_ = environment;
  flags.insert(flags.begin(), {"--data-dir", data_.path(), "--device", "cpu",
                               "--drain", "1ms"});
  server_.emplace(flags, environment_);
  model_.emplace(server_->address());
}

void LifecycleTest::StartWithVersions(int count,
                                      const std::vector<std::string>& flags) {
  Start(flags);
  for (int version = 1; version <= count; ++version) {
    Must(model().Upload(PolicyFile(version), "hold: true"));
  }
}

void LifecycleTest::Stop(int signal) {
  server_->process().Signal(signal);
  EXPECT_EQ(server_->process().Wait(), signal == SIGKILL ? 128 + SIGKILL : 0)
      << server_->log();
  server_.reset();
}

void LifecycleTest::Restart(int signal) {
  Stop(signal);
  Start(flags_, environment_);
}

std::vector<uint64_t> LifecycleTest::Versions() const {
  const api::ModelInfo info = Must(model().Info());
  std::vector<uint64_t> numbers;
  for (const api::VersionInfo& version : info.versions()) {
    numbers.push_back(version.version());
  }
  return numbers;
}

std::string LifecycleTest::Snapshot() const {
  api::ModelInfo info = Must(model().Info());
  info.clear_placement();  // Its memory grows with use.
  api::Normalization statistics = Must(model().Normalization());
  // These describe the recent steps, which are not stored.
  statistics.clear_recent_rows();
  statistics.clear_drift();
  statistics.clear_outliers();
  return info.DebugString() + statistics.DebugString();
}

std::vector<float> LifecycleTest::Rows(int64_t count, float center,
                                       float spread) {
  Tensor rows = RandomTensor({count, kFeatures}, random_, spread);
  for (float& value : rows.values) value += center;
  return rows.values;
}

}  // namespace reflexd
