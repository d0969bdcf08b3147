// Proximal policy optimization. docs/ppo-and-sac.md describes a round.

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/learn/algorithm.h"
#include "core/learn/minibatches.h"
#include "core/learn/ppo_parts.h"
#include "core/learn/settings.h"

namespace reflexd::learn {
namespace {

constexpr uint64_t kNumbersVersion = 1;
// A round's steps stop at this many times the target divergence.
constexpr double kOvershoot = 4;
// A round that moves the policy further is taken back, and several such rounds
// in a row mean that it has diverged.
constexpr double kWildDivergence = 1;
constexpr int64_t kMostWildRounds = 3;
constexpr double kMostRateChange = 1.5;
constexpr double kLeastRateShare = 1e-4;
// While nothing happens, advantages are only the critic's errors, and following
// those would ruin a good policy. So each uneventful round in a row takes
// smaller steps, until they are not worth taking.
constexpr double kUneventfulShare = 0.8;
constexpr int64_t kMostUneventfulRounds = 16;
constexpr double kEpisodeMemory = 0.8;

// What a checkpoint keeps, beside the networks.
struct Progress {
  int64_t steps = 0;
  int64_t masked = 0;
  int64_t updates = 0;
  int64_t warm_up_rounds = 0;     // Those still to come.
  int64_t uneventful_rounds = 0;  // The latest, in a row.
  double last_reward = 0;
  // Sums that fade from round to round, and their ratio when this round began.
  double recent_steps = 0;
  double recent_ends = 0;
  double episode_steps = 0;
  double rate = 0;  // The policy's.
};

class Ppo final : public Algorithm {
 public:
  Ppo(PpoPolicy policy, PpoParts parts, uint64_t revision, uint64_t seed)
      : parts_(std::move(parts)),
        tuning_(parts_.tuning),
        seed_(seed),
        was_trained_(policy.trained),
        revision_(revision),
        policies_{std::move(policy.graph)},
        begun_with_(policies_.back()),
        intake_(parts_.layout),
        rollout_(parts_.layout),
        notices_(std::move(policy.notices)) {
    for (const size_t node : policy.normalizers)
      normalizers_.emplace_back(node, begun_with_.nodes()[node]);
    notices_.insert(notices_.end(), parts_.notices.begin(),
                    parts_.notices.end());
    progress_.rate =
        policy.trained ? tuning_.first_rate_if_trained : tuning_.most_rate;
    if (policy.trained) {
      progress_.warm_up_rounds = parts_.keeps_critic
                                     ? (tuning_.warm_up_rounds + 1) / 2
                                     : tuning_.warm_up_rounds;
    }
  }

  const Graph& policy() const override { return policies_.back(); }
  uint64_t revision() const override { return revision_; }

  absl::Status Add(const Transition& step) override {
    const auto fits = [](absl::Span<const float> values, const Lines& lines) {
      return std::ssize(values) == lines.width();
    };
    if (!fits(step.observation, intake_.observations) ||
        !(step.state.empty() || fits(step.state, intake_.states)) ||
        !(step.next_observation.empty() ||
          fits(step.next_observation, intake_.observations))) {
      return Invalid(
          "a transition does not fit a policy with %d inputs and %d numbers of "
          "state",
          intake_.observations.width(), intake_.states.width());
    }
    RETURN_IF_ERROR(CheckReward(step.reward));
    ++progress_.steps;
    ++progress_.recent_steps;
    if (step.terminated || step.truncated) ++progress_.recent_ends;
    const bool is_known =
        step.revision >= OldestRevision() && step.revision <= revision_;
    if (!intake_.Add(step, is_known)) ++progress_.masked;
    return absl::OkStatus();
  }

  int64_t wanted() const override {
    if (phase_ != Phase::kGathering || intake_.is_full()) return 0;
    return std::max<int64_t>(
        tuning_.RoundFor(intake_.robots(), progress_.episode_steps) -
            intake_.learnable(),
        0);
  }

  absl::StatusOr<bool> Learn(absl::FunctionRef<bool()> stop) override {
    RETURN_IF_ERROR(failure_);
    do {
      failure_ = phase_ == Phase::kGathering ? BeginRound()
                 : phase_ == Phase::kPolicy  ? StepPolicy()
                                             : StepCritic();
      RETURN_IF_ERROR(failure_);
    } while (phase_ != Phase::kGathering && !stop());
    return phase_ == Phase::kGathering;
  }

  absl::StatusOr<std::vector<float>> Numbers() override {
    NumberWriter writer;
    writer.Whole(kNumbersVersion);
    writer.Whole(was_trained_ ? 1 : 0);
    writer.Whole(parts_.keeps_critic ? 1 : 0);
    writer.Whole(normalizers_.size());
    for (const auto& [node, unused] : normalizers_) writer.Whole(node);
    for (const int64_t count :
         {progress_.steps, progress_.masked, progress_.updates,
          progress_.warm_up_rounds, progress_.uneventful_rounds}) {
      writer.Whole(count);
    }
    for (const double amount : {progress_.recent_steps, progress_.recent_ends,
                                progress_.episode_steps}) {
      writer.Real(amount);
    }
    writer.Real(progress_.last_reward);
    writer.Real(progress_.rate);
    for (const auto& [node, normalizer] : normalizers_) normalizer.Save(writer);
    RETURN_IF_ERROR(
        parts_.actor->network().Save(writer, /*with_weights=*/false));
    RETURN_IF_ERROR(parts_.critic->Save(writer));
    return std::move(writer.numbers);
  }

  // Reads what follows the part that ResumedPolicy has read.
  absl::Status Resume(NumberReader& reader) {
    for (int64_t* count :
         {&progress_.steps, &progress_.masked, &progress_.updates,
          &progress_.warm_up_rounds, &progress_.uneventful_rounds}) {
      *count = reader.Count();
    }
    for (double* amount : {&progress_.recent_steps, &progress_.recent_ends,
                           &progress_.episode_steps}) {
      *amount = std::max(reader.Real(), 0.0);
    }
    progress_.last_reward = reader.Real();
    progress_.rate = std::clamp(reader.Real(), 0.0, tuning_.most_rate);
    for (auto& [node, normalizer] : normalizers_) normalizer.Restore(reader);
    RETURN_IF_ERROR(
        parts_.actor->network().Restore(reader, /*with_weights=*/false));
    RETURN_IF_ERROR(parts_.critic->Restore(reader));
    return reader.Finish();
  }

  Figures figures() const override {
    Figures figures = figures_;
    figures.updates = progress_.updates;
    figures.masked = progress_.masked;
    return figures;
  }
  int64_t bytes() const override { return parts_.bytes; }
  std::vector<std::string> notices() const override { return notices_; }

 private:
  enum class Phase { kGathering, kPolicy, kCritic };

  // Of the round that is under way.
  struct Round {
    double share = 1;  // Of the rates and of the target divergence.
    double recent_divergence = 0;
    int64_t policy_steps = 0;
    int64_t critic_steps = 0;
    Figures sums;
  };

  uint64_t OldestRevision() const { return revision_ + 1 - policies_.size(); }

  absl::Status BeginRound() {
    const int64_t batch = tuning_.BatchFor(tuning_.RoundFor(intake_.robots()));
    progress_.episode_steps =
        progress_.recent_steps / std::max(progress_.recent_ends, 1.0);
    progress_.recent_steps *= kEpisodeMemory;
    progress_.recent_ends *= kEpisodeMemory;
    std::swap(intake_, rollout_);
    for (size_t age = 0; age < policies_.size(); ++age) {
      RETURN_IF_ERROR(parts_.actor->Replay(policies_[age],
                                           OldestRevision() + age, rollout_));
    }
    for (Rollout::Row& row : rollout_.rows) {
      if (!row.learns || (row.has_state && row.revision >= OldestRevision()))
        continue;
      row.learns = false;
      ++progress_.masked;
    }
    // A row that is passed on must still be known in the next round.
    rollout_.PassOn(OldestRevision() + (policies_.size() > kMostLag ? 1 : 0),
                    intake_);

    std::vector<int32_t> learnable;
    for (int32_t row = 0; row < rollout_.size(); ++row) {
      if (rollout_.rows[row].learns) learnable.push_back(row);
    }
    begun_with_ = policy();
    if (learnable.size() < 2) return EndRound();
    CountUneventfulRounds(learnable);
    if (progress_.uneventful_rounds > kMostUneventfulRounds) return EndRound();
    RETURN_IF_ERROR(UpdateNormalizers(learnable));
    RETURN_IF_ERROR(
        parts_.actor->Review(begun_with_, rollout_, parts_.critic->features()));
    parts_.critic->Prepare(rollout_);

    const double share_done =
        static_cast<double>(progress_.steps - std::ssize(learnable)) /
        static_cast<double>(tuning_.total_steps);
    round_ = {.share = std::max(1 - share_done, tuning_.last_share)};
    Random random(seed_ + revision_, "batches");
    critic_batches_ = {std::move(learnable), batch, tuning_.epochs,
                       random.Next()};
    if (progress_.warm_up_rounds > 0) {
      phase_ = Phase::kCritic;
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(parts_.critic->Estimate(rollout_, tuning_.gamma,
                                            tuning_.gae_lambda, false));
    StandardizeAdvantages(absl::MakeSpan(rollout_.rows));
    std::vector<Stretch> stretches =
        CutIntoStretches(rollout_.rows, std::min(tuning_.window, batch));
    const int64_t longest =
        std::ranges::max(stretches, {}, &Stretch::steps).steps;
    policy_batches_ = {std::move(stretches), batch / longest, tuning_.epochs,
                       random.Next()};
    progress_.rate = std::min(progress_.rate, tuning_.most_rate * round_.share);
    phase_ = Phase::kPolicy;
    return absl::OkStatus();
  }

  // In an uneventful round, each step pays as before and no episode terminates.
  void CountUneventfulRounds(absl::Span<const int32_t> learnable) {
    const bool is_uneventful = std::ranges::all_of(learnable, [&](int32_t row) {
      return rollout_.rows[row].reward == progress_.last_reward &&
             !rollout_.rows[row].terminated;
    });
    progress_.last_reward = rollout_.rows[learnable.back()].reward;
    progress_.uneventful_rounds =
        is_uneventful ? progress_.uneventful_rounds + 1 : 0;
  }

  // The statistics change before the weights do, so the weights suit them.
  absl::Status UpdateNormalizers(absl::Span<const int32_t> rows) {
    for (auto& [node, normalizer] : normalizers_) {
      int64_t offset = 0;
      const ValueId input = begun_with_.nodes()[node].inputs[0];
      for (const Port& port : begun_with_.inputs()) {
        if (port.value == input) break;
        offset += begun_with_.size(port.value);
      }
      const int64_t size = begun_with_.size(input);
      for (const int32_t row : rows)
        normalizer.Add(rollout_.observations[row].subspan(offset, size));
      normalizer.Refresh();
      ASSIGN_OR_RETURN(begun_with_,
                       normalizer.statistics().ApplyTo(begun_with_, node));
    }
    return absl::OkStatus();
  }

  absl::Status StepPolicy() {
    // The batch after the last epoch only checks what the last step did.
    const bool is_over = policy_batches_.is_over();
    ASSIGN_OR_RETURN(
        const PpoActor::Losses losses,
        parts_.actor->Measure(rollout_, policy_batches_.Next(),
                              tuning_.clip_range, tuning_.entropy_weight));
    // One batch says little, since the estimate has a long tail.
    const double weight =
        std::max(2.0 / static_cast<double>(round_.policy_steps + 2), 0.125);
    round_.recent_divergence +=
        weight * (losses.divergence - round_.recent_divergence);
    const double target = tuning_.target_divergence * round_.share;
    if (is_over || (round_.policy_steps > 0 &&
                    round_.recent_divergence > kOvershoot * target)) {
      AdaptRate(target, losses.divergence);
      if (wild_rounds_ >= kMostWildRounds)
        return Diverged("each step changes the policy beyond recognition");
      phase_ = Phase::kCritic;
      return absl::OkStatus();
    }
    const double rate = progress_.rate *
                        std::pow(kUneventfulShare, progress_.uneventful_rounds);
    ASSIGN_OR_RETURN(const double norm,
                     parts_.actor->Step(rate, tuning_.clip_norm));
    ++round_.policy_steps;
    ++progress_.updates;
    round_.sums.policy_loss += losses.policy;
    round_.sums.entropy += losses.entropy;
    round_.sums.gradient_norm += norm;
    round_.sums.learning_rate += rate;
    return absl::OkStatus();
  }

  void AdaptRate(double target, double last_divergence) {
    wild_rounds_ = last_divergence > kWildDivergence ? wild_rounds_ + 1 : 0;
    // For small steps, the divergence grows with the square of the rate.
    const double factor =
        wild_rounds_ > 0
            ? 0.1
            : std::clamp(std::sqrt(target / (round_.recent_divergence + 1e-12)),
                         1 / kOvershoot, kMostRateChange);
    progress_.rate =
        std::clamp(progress_.rate * factor, kLeastRateShare * tuning_.most_rate,
                   tuning_.most_rate);
  }

  absl::Status StepCritic() {
    // Each new estimate carries the rewards further back.
    if (progress_.warm_up_rounds > 0 && critic_batches_.starts_epoch()) {
      RETURN_IF_ERROR(parts_.critic->Estimate(rollout_, tuning_.gamma,
                                              tuning_.gae_lambda, true));
    }
    ASSIGN_OR_RETURN(const double loss,
                     parts_.critic->Step(critic_batches_.Next(),
                                         tuning_.critic_rate * round_.share,
                                         tuning_.clip_norm));
    ++round_.critic_steps;
    ++progress_.updates;
    round_.sums.critic_loss += loss;
    if (!critic_batches_.is_over()) return absl::OkStatus();

    if (progress_.warm_up_rounds > 0) {
      --progress_.warm_up_rounds;
    } else if (wild_rounds_ == 0) {
      ASSIGN_OR_RETURN(begun_with_, parts_.actor->Trained(begun_with_));
    }
    const auto steps =
        static_cast<double>(std::max<int64_t>(round_.policy_steps, 1));
    figures_ = {.policy_loss = round_.sums.policy_loss / steps,
                .critic_loss = round_.sums.critic_loss /
                               static_cast<double>(round_.critic_steps),
                .gradient_norm = round_.sums.gradient_norm / steps,
                .learning_rate = round_.sums.learning_rate / steps,
                .entropy = round_.sums.entropy / steps};
    return EndRound();
  }

  absl::Status EndRound() {
    policies_.push_back(begun_with_);
    if (policies_.size() > kMostLag + 1) policies_.pop_front();
    ++revision_;
    phase_ = Phase::kGathering;
    return absl::OkStatus();
  }

  PpoParts parts_;
  const PpoTuning& tuning_;
  const uint64_t seed_;
  const bool was_trained_;  // Before the job began.
  uint64_t revision_;
  std::deque<Graph> policies_;  // Of the latest revisions, oldest first.
  Graph begun_with_;            // The policy, with this round's statistics.
  std::vector<std::pair<size_t, RunningNormalizer>> normalizers_;  // By node.
  Rollout intake_;   // For the next round.
  Rollout rollout_;  // Of this one.
  std::vector<std::string> notices_;

  Progress progress_;
  Phase phase_ = Phase::kGathering;
  Round round_;
  Minibatches<Stretch> policy_batches_;
  Minibatches<int32_t> critic_batches_;
  int64_t wild_rounds_ = 0;  // The latest, in a row.
  Figures figures_;
  absl::Status failure_;
};

// Reads the start of Ppo::Numbers, and drops a critic that the job did not use.
absl::StatusOr<PpoPolicy> ResumedPolicy(const Graph& graph,
                                        NumberReader& reader,
                                        Settings& settings) {
  PpoPolicy policy{graph};
  RETURN_IF_ERROR(reader.ExpectFormat(kNumbersVersion));
  bool fits = std::ranges::count(graph.nodes(), "sample", [](const Node& node) {
                return node.layer->type();
              }) == 1;
  policy.trained = reader.Whole() != 0;
  if (reader.Whole() == 0) settings.critic.reset();
  for (uint64_t count = reader.Whole(); fits && count > 0; --count) {
    const uint64_t node = reader.Whole();
    fits = reader.status().ok() && node < graph.nodes().size() &&
           graph.nodes()[node].layer->type() == Standardize::kType &&
           std::ranges::count(graph.inputs(), graph.nodes()[node].inputs[0],
                              &Port::value) > 0;
    policy.normalizers.push_back(node);
  }
  if (fits) return policy;
  return absl::DataLossError("the saved state is not PPO's for this model");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Algorithm>> NewTunedPpo(Backend& backend,
                                                       const Start& start,
                                                       const Settings& given,
                                                       PpoTuning tuning) {
  RETURN_IF_ERROR(CheckSettings(given, start.policy));
  if (!given.residual.empty() || given.updates_per_step || given.buffer_steps) {
    return Invalid(
        "--residual, --updates-per-step and --buffer-steps are SAC's; leave "
        "them out, or give --algorithm sac");
  }
  Settings settings = given;
  NumberReader reader(start.numbers);
  ASSIGN_OR_RETURN(PpoPolicy policy,
                   start.numbers.empty()
                       ? PrepareForPpo(start.policy, settings)
                       : ResumedPolicy(start.policy, reader, settings));
  if (policy.trained) tuning.least_round = tuning.least_round_if_trained;
  ASSIGN_OR_RETURN(PpoParts parts,
                   PpoParts::Create(backend, policy.graph, settings, tuning));
  auto ppo = std::make_unique<Ppo>(std::move(policy), std::move(parts),
                                   start.revision, settings.seed);
  if (!start.numbers.empty()) RETURN_IF_ERROR(ppo->Resume(reader));
  return ppo;
}

absl::StatusOr<std::unique_ptr<Algorithm>> NewPpo(Backend& backend,
                                                  const Start& start,
                                                  const Settings& settings) {
  RETURN_IF_ERROR(CheckSettings(settings, start.policy));
  return NewTunedPpo(backend, start, settings,
                     PpoTuning::Of(settings, start.policy));
}

}  // namespace reflexd::learn
