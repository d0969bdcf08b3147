// Soft actor-critic as an Algorithm: its rounds, its memory and its resuming.

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/learn/algorithm.h"
#include "core/learn/frozen_policy.h"
#include "core/learn/graph_queries.h"
#include "core/learn/sac_policy.h"
#include "core/learn/sac_tuning.h"
#include "core/learn/settings.h"
#include "core/learn/untrained.h"
#include "core/ops/keyed_noise.h"

namespace reflexd::learn {
namespace sac {
namespace {

constexpr uint64_t kNumbersFormat = 0x5ac0001;
// When robots outrun the learner, it owes updates for at most this many of
// their steps, and a round makes up for at most this many.
constexpr int64_t kMostOwedSteps = 16384;
constexpr int64_t kMostRoundSteps = 1024;
// A weight may grow to this many times the largest at the start, or than 1.
constexpr float kMostWeightGrowth = 1e3;

// A larger number comes from a broken sensor, and would spoil the statistics.
bool IsPlausible(absl::Span<const float> values) {
  return std::ranges::all_of(values,
                             [](float x) { return std::abs(x) <= 1e12F; });
}

float LargestWeight(const Graph& graph) {
  float largest = 1;
  for (const Node& node : graph.nodes()) {
    for (const Parameter& parameter : node.parameters) {
      if (!parameter.trained) continue;
      for (const float weight : parameter.tensor->values)
        largest = std::max(largest, std::abs(weight));
    }
  }
  return largest;
}

// `whole`, with the layers that `part` has of the same name.
absl::StatusOr<Graph> WithLayersOf(const Graph& whole, const Graph& part) {
  std::vector<Node> nodes = whole.nodes();
  for (Node& node : nodes) {
    const auto own = std::ranges::find(part.nodes(), node.name, &Node::name);
    if (own != part.nodes().end() && IsTrained(node))
      node.parameters = own->parameters;
  }
  return whole.WithValues(std::move(nodes), whole.states());
}

class Sac final : public Algorithm {
 public:
  Sac(Graph policy, PolicyParts parts, uint64_t revision, uint64_t seed,
      std::vector<std::string> notices)
      : policy_(std::move(policy)),
        parts_(std::move(parts)),
        revision_(revision),
        seed_(seed),
        notices_(std::move(notices)),
        largest_weight_(kMostWeightGrowth * LargestWeight(parts_.actor)),
        critic_normalizer_(parts_.features) {}

  absl::Status Build(Backend& backend, const Settings& settings,
                     std::optional<Graph> kept_critics);
  absl::Status Resume(NumberReader& reader);

  const Graph& policy() const override { return policy_; }
  uint64_t revision() const override { return revision_; }

  absl::Status Add(const Transition& step) override {
    RETURN_IF_ERROR(Take(step, /*is_new=*/true));
    if (step.demonstrated) return absl::OkStatus();
    ++steps_;
    owed_steps_ = std::min(
        owed_steps_ + 1, std::max(kMostOwedSteps, 2 * tuning_.steps_per_round));
    return absl::OkStatus();
  }

  int64_t wanted() const override {
    if (updates_left_) return 0;
    return std::max({tuning_.steps_per_round - owed_steps_,
                     tuning_.first_steps - steps_in_memory_, int64_t{0}});
  }

  absl::StatusOr<bool> Learn(absl::FunctionRef<bool()> stop) override {
    RETURN_IF_ERROR(failure_);
    absl::StatusOr<bool> ended = WorkOnRound(stop);
    failure_ = ended.status();
    return ended;
  }

  absl::StatusOr<std::vector<float>> Numbers() override;
  int64_t remembers() const override { return buffer_rows_; }
  absl::Status Restore(const Transition& step) override {
    return Take(step, /*is_new=*/false);
  }

  Figures figures() const override {
    Figures figures = networks_->figures();
    figures.updates = updates_;
    figures.masked = replay_->masked();
    figures.learning_rate = tuning_.CriticRate(steps_);
    return figures;
  }
  int64_t bytes() const override { return bytes_; }
  std::vector<std::string> notices() const override { return notices_; }

 private:
  absl::Status BuildMemory(Backend& backend, const Settings& settings);
  absl::Status Take(const Transition& step, bool is_new);
  absl::Status Flush();
  // Takes a transition whose observations are features.
  void Keep(Transition step);
  absl::StatusOr<bool> WorkOnRound(absl::FunctionRef<bool()> stop);
  absl::Status BeginRound();
  absl::Status Update();
  absl::Status EndRound();
  absl::StatusOr<Graph> WithStatistics(Graph graph) const;
  absl::Span<const float> Noise(Random& random);

  Graph policy_;
  PolicyParts parts_;  // Its actor has the weights of `policy_`.
  uint64_t revision_;
  const uint64_t seed_;
  std::vector<std::string> notices_;
  const float largest_weight_;
  Tuning tuning_;
  bool untrained_ = false;
  bool keeps_critics_ = false;
  int64_t buffer_rows_ = 0;
  int64_t bytes_ = 0;

  std::unique_ptr<FrozenPolicy> frozen_;  // For a residual.
  bool takes_new_steps_ = true;           // Or those from before a restart.
  std::optional<ReplayBuffer> replay_;
  std::optional<Networks> networks_;
  std::vector<RunningNormalizer> normalizers_;  // For each of the policy's.
  RunningNormalizer critic_normalizer_;
  CriticUnits units_;
  double target_entropy_ = 0;
  bool may_lower_target_entropy_ = false;

  int64_t steps_ = 0;
  int64_t steps_in_memory_ = 0;  // Since the start or the restart.
  int64_t owed_steps_ = 0;
  double owed_share_ = 0;  // Of one update.
  int64_t updates_ = 0;
  std::optional<int64_t> updates_left_;  // Set during a round.
  absl::Status failure_;

  ReplayBatch batch_;
  std::vector<float> noise_;
  std::vector<float> action_;
};

absl::Status Sac::Build(Backend& backend, const Settings& settings,
                        std::optional<Graph> kept_critics) {
  untrained_ = settings.untrained;
  keeps_critics_ = kept_critics.has_value();
  std::optional<Graph> critics = std::move(kept_critics);
  const int64_t inputs = parts_.features + parts_.actions.size();
  if (keeps_critics_) {
    notices_.emplace_back("It goes on with the critics that the model kept.");
  } else {
    const int64_t width = WidthFor(parts_.actor, inputs);
    // Two first layers, with gradients, targets and Adam's state.
    if (2 * inputs * width * 5 * int64_t{sizeof(float)} > settings.max_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("critics for %d inputs do not fit into %s; raise "
                          "--max-training-bytes",
                          inputs, FormatBytes(settings.max_bytes)));
    }
    ASSIGN_OR_RETURN(critics, NewCritics(inputs, width, seed_));
    notices_.push_back(
        absl::StrFormat("It built two critics of two layers of %d.", width));
  }
  tuning_ = Tuning::For(settings, critics->ParameterCount());

  BackpropOptions options{.capacity = tuning_.batch_size,
                          .max_bytes = settings.max_bytes,
                          .precision = settings.precision};
  for (const Node& node : parts_.actor.nodes()) {
    if (settings.frozen.contains(node.name)) options.frozen.insert(node.name);
  }
  ASSIGN_OR_RETURN(Network actor,
                   Network::Create(backend, parts_.actor, options));
  options.frozen.clear();
  options.input_gradients = true;
  options.target_weights = true;
  options.max_bytes -= actor.bytes();
  ASSIGN_OR_RETURN(Network critic_network,
                   Network::Create(backend, *critics, options));
  // The host holds the graphs, a batch in several forms, and what Numbers
  // makes.
  const int64_t host_floats = 5 * critics->ParameterCount() +
                              5 * parts_.actor.ParameterCount() +
                              tuning_.batch_size * 16 * inputs;
  bytes_ = actor.bytes() + critic_network.bytes() +
           int64_t{sizeof(float)} * host_floats;
  networks_.emplace(std::move(actor), std::move(critic_network),
                    parts_.actions);
  networks_->temperature().log_value = std::log(tuning_.first_temperature);

  for (const ActionAxis& axis : parts_.actions.axes)
    target_entropy_ -= axis.gain == 0 ? 0 : 1;
  may_lower_target_entropy_ = settings.noise.has_value();
  for (const FeatureNormalizer& normalizer : parts_.normalizers) {
    normalizers_.emplace_back(
        *std::ranges::find(policy_.nodes(), normalizer.layer, &Node::name));
  }
  return BuildMemory(backend, settings);
}

absl::Status Sac::BuildMemory(Backend& backend, const Settings& settings) {
  ReplaySpec spec{.features = parts_.features,
                  .actions = parts_.actions.size(),
                  .horizon = tuning_.horizon,
                  .gamma = tuning_.gamma};
  const int64_t room = std::max<int64_t>(settings.max_bytes - bytes_, 0);
  spec.episodes = EpisodesWithin(room, spec, policy_.StateSize());
  if (parts_.frozen) {
    ASSIGN_OR_RETURN(frozen_, FrozenPolicy::Create(backend, *parts_.frozen,
                                                   spec.episodes, room));
    bytes_ += frozen_->bytes();
  }
  RETURN_IF_ERROR(
      FitRows(settings, tuning_.batch_size, bytes_, spec, notices_));
  buffer_rows_ = spec.own_rows;
  bytes_ += spec.Bytes();
  replay_.emplace(spec);
  return absl::OkStatus();
}

absl::Status Sac::Take(const Transition& step, bool is_new) {
  RETURN_IF_ERROR(failure_);
  const auto fits = [](absl::Span<const float> values, int64_t size) {
    return values.empty() || std::ssize(values) == size;
  };
  const int64_t size = ObservationSize(policy_);
  if (std::ssize(step.observation) != size ||
      !fits(step.next_observation, size) ||
      !fits(step.state, policy_.StateSize()) ||
      std::ssize(step.action) != parts_.actions.size()) {
    return Invalid(
        "the model takes %d values and gives %d, but a step has %d and %d, a "
        "final observation of %d and a state of %d",
        size, parts_.actions.size(), step.observation.size(),
        step.action.size(), step.next_observation.size(), step.state.size());
  }
  RETURN_IF_ERROR(CheckReward(step.reward));
  if (is_new != takes_new_steps_) RETURN_IF_ERROR(Flush());
  takes_new_steps_ = is_new;
  if (!step.demonstrated) ++steps_in_memory_;
  if (frozen_)
    return frozen_->Add(step, [&](const Transition& seen) { Keep(seen); });
  Keep(step);
  return absl::OkStatus();
}

absl::Status Sac::Flush() {
  if (!frozen_) return absl::OkStatus();
  return frozen_->Flush([&](const Transition& seen) { Keep(seen); });
}

void Sac::Keep(Transition step) {
  if (step.observation.empty() || !IsPlausible(step.observation) ||
      !IsPlausible(step.action))
    return replay_->Skip(step);
  if (!IsPlausible(step.next_observation)) step.next_observation = {};
  action_.clear();
  for (const float action : step.action) {
    action_.push_back(parts_.actions.Normalized(action, std::ssize(action_),
                                                step.observation.data()));
  }
  step.action = action_;
  replay_->Add(step, takes_new_steps_);
  if (!takes_new_steps_) return;
  critic_normalizer_.Add(step.observation);
  for (size_t i = 0; i < normalizers_.size(); ++i) {
    const FeatureNormalizer& part = parts_.normalizers[i];
    normalizers_[i].Add(step.observation.subspan(part.offset, part.size));
  }
}

absl::StatusOr<bool> Sac::WorkOnRound(absl::FunctionRef<bool()> stop) {
  if (!updates_left_) RETURN_IF_ERROR(BeginRound());
  while (*updates_left_ > 0) {
    RETURN_IF_ERROR(Update());
    if (--*updates_left_ > 0 && stop()) return false;
  }
  RETURN_IF_ERROR(EndRound());
  updates_left_.reset();
  ++revision_;
  return true;
}

absl::StatusOr<Graph> Sac::WithStatistics(Graph graph) const {
  for (size_t i = 0; i < normalizers_.size(); ++i) {
    const auto node = std::ranges::find(
        graph.nodes(), parts_.normalizers[i].layer, &Node::name);
    if (node == graph.nodes().end()) continue;
    ASSIGN_OR_RETURN(graph, normalizers_[i].statistics().ApplyTo(
                                graph, node - graph.nodes().begin()));
  }
  return graph;
}

absl::Status Sac::BeginRound() {
  RETURN_IF_ERROR(Flush());
  const int64_t steps =
      std::min(owed_steps_, std::max(kMostRoundSteps, tuning_.steps_per_round));
  owed_steps_ -= steps;
  double updates = 0;
  owed_share_ = std::modf(
      owed_share_ + static_cast<double>(steps) * tuning_.updates_per_step,
      &updates);
  updates_left_ = replay_->empty() ? 0 : static_cast<int64_t>(updates);

  // New critics work in units that make all rewards look alike. Kept ones have
  // their own, and then the temperature takes the rewards' scale.
  const double seen = replay_->ReturnScale();
  const double scale = seen > 1e-20 ? seen : 1;
  critic_normalizer_.Refresh();
  units_ = keeps_critics_
               ? CriticUnits{nullptr, 1, scale}
               : CriticUnits{&critic_normalizer_, tuning_.value_spread / scale,
                             tuning_.value_spread};
  if (normalizers_.empty()) return absl::OkStatus();
  for (RunningNormalizer& normalizer : normalizers_) normalizer.Refresh();
  ASSIGN_OR_RETURN(const Graph actor, WithStatistics(parts_.actor));
  return networks_->actor().pass().SetValues(actor);
}

absl::Span<const float> Sac::Noise(Random& random) {
  noise_.resize(batch_.actions.size());
  ops::DrawNoise(ops::NoiseKind::kNormal, random.Next(), 0,
                 absl::MakeSpan(noise_));
  return noise_;
}

absl::Status Sac::Update() {
  Random random(Random(seed_, "sac").Next() ^ Random(updates_).Next());
  replay_->Draw(tuning_.batch_size, random, batch_);
  if (updates_ == 0 && may_lower_target_entropy_) {
    // Whoever asks for little noise does not want it to grow.
    ASSIGN_OR_RETURN(const double entropy,
                     networks_->Entropy(batch_, Noise(random)));
    target_entropy_ = std::min(target_entropy_, entropy);
  }
  RETURN_IF_ERROR(networks_->UpdateCritics(batch_, Noise(random), units_,
                                           tuning_.CriticRate(steps_)));
  const int64_t update = updates_++;
  if (!tuning_.UpdatesActor(update)) return absl::OkStatus();
  RETURN_IF_ERROR(
      networks_->critics().pass().MoveTargets(tuning_.TargetShare(update)));
  if (update < tuning_.critic_warmup) return absl::OkStatus();
  return networks_->UpdateActor(
      batch_, Noise(random), units_,
      tuning_.ActorStepAt(update, steps_, target_entropy_));
}

absl::Status Sac::EndRound() {
  ASSIGN_OR_RETURN(Graph actor, networks_->actor().CurrentGraph());
  if (LargestWeight(actor) > largest_weight_)
    return Diverged("the policy's weights grow without limit");
  if (!batch_.actions.empty()) {
    Random random(updates_);
    RETURN_IF_ERROR(networks_->Entropy(batch_, Noise(random)).status());
  }
  ASSIGN_OR_RETURN(Graph policy, WithLayersOf(policy_, actor));
  ASSIGN_OR_RETURN(policy_, WithStatistics(std::move(policy)));
  parts_.actor = std::move(actor);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> Sac::Numbers() {
  RETURN_IF_ERROR(failure_);
  RETURN_IF_ERROR(Flush());
  NumberWriter writer;
  writer.Whole(kNumbersFormat);
  writer.Whole(untrained_ ? 1 : 0);
  writer.Whole(keeps_critics_ ? 1 : 0);
  writer.Whole(steps_);
  writer.Whole(updates_);
  writer.Real(target_entropy_);
  replay_->Save(writer);
  critic_normalizer_.Save(writer);
  for (const RunningNormalizer& normalizer : normalizers_)
    normalizer.Save(writer);
  RETURN_IF_ERROR(networks_->Save(writer));
  return std::move(writer.numbers);
}

// NewSac has read what decides how the networks are built.
absl::Status Sac::Resume(NumberReader& reader) {
  steps_ = reader.Count();
  updates_ = reader.Count();
  target_entropy_ = reader.Real();
  replay_->Restore(reader);
  critic_normalizer_.Restore(reader);
  for (RunningNormalizer& normalizer : normalizers_) normalizer.Restore(reader);
  RETURN_IF_ERROR(networks_->Restore(reader));
  return reader.Finish();
}

}  // namespace
}  // namespace sac

absl::StatusOr<std::unique_ptr<Algorithm>> NewSac(Backend& backend,
                                                  const Start& start,
                                                  const Settings& settings) {
  RETURN_IF_ERROR(CheckSettings(settings, start.policy));
  const bool resumes = !start.numbers.empty();
  Settings own = settings;
  std::vector<std::string> notices;
  Graph policy = start.policy;
  NumberReader reader(start.numbers);
  bool keeps_critics = false;
  if (resumes) {
    RETURN_IF_ERROR(reader.ExpectFormat(sac::kNumbersFormat));
    own.untrained = reader.Whole() != 0;
    keeps_critics = reader.Whole() != 0;
  } else {
    own.untrained = own.residual.empty() &&
                    (own.untrained || (!own.critic && LooksUntrained(policy)));
    ASSIGN_OR_RETURN(policy, sac::PreparePolicy(policy, own, notices));
  }
  ASSIGN_OR_RETURN(sac::PolicyParts parts, sac::SplitPolicy(policy, own));
  if (!resumes)
    keeps_critics = sac::SuitsKeptCritics(start.policy, own, parts.actions);
  std::optional<Graph> critics;
  if (own.critic && keeps_critics)
    critics = sac::KeptCritics(*own.critic, policy, parts.actions.size());
  if (own.critic && !critics) {
    notices.emplace_back(
        "The model's critic is left unused: it does not judge the actions that "
        "SAC chooses.");
  }
  auto algorithm =
      std::make_unique<sac::Sac>(std::move(policy), std::move(parts),
                                 start.revision, own.seed, std::move(notices));
  RETURN_IF_ERROR(algorithm->Build(backend, own, std::move(critics)));
  if (resumes) RETURN_IF_ERROR(algorithm->Resume(reader));
  return algorithm;
}

}  // namespace reflexd::learn
