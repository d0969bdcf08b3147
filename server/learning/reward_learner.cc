#include "server/learning/reward_learner.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/trainers_noise.h"
#include "server/learning/demonstrations.h"
#include "server/learning/learning_progress.h"
#include "server/learning/learning_settings.h"
#include "server/learning/patient_worker.h"
#include "server/learning/replica_exchange.h"
#include "server/learning/return_verdict.h"
#include "server/rollouts/outcome_stream.h"
#include "server/training/publishing.h"
#include "server/training/supervised_learner.h"
#include "server/training/training_settings.h"

namespace reflexd {
namespace {

constexpr std::chrono::milliseconds kLearningSlice(50);
// Each time that a job is resumed, its revisions go on from a further multiple
// of this, since robots may have run later ones than its checkpoint has.
constexpr uint64_t kRevisionsPerRun = 1'000'000'000;
// Steps wait for a round's end, unless they take more than this.
constexpr int64_t kMostWaitingBytes = 16 << 20;
constexpr int64_t kMostRobots = 2 * kMaxRowsPerStep;

// Whether it is a description that gave none of its parameters. The weights of
// a small network are too few for the algorithms to tell.
bool WasUploadedUntrained(const KeptVersion& version) {
  const auto count = version.loaded->graph().ParameterCount();
  const std::string all =
      absl::StrFormat("%d of %d parameters are untrained", count, count);
  return std::ranges::any_of(
      version.record.notices(),
      [&](const std::string& notice) { return notice.starts_with(all); });
}

// It alternates between gathering steps and learning from them. The job's
// thread does all but the arithmetic, so the idle one takes no lock of a step.
class RewardLearner final : public Learner {
 public:
  RewardLearner(Explorations& explorations, const TrainingContext& context,
                stored::Job& record)
      : explorations_(explorations),
        context_(context),
        record_(record),
        share_(context.memory),
        progress_(record) {}
  ~RewardLearner() override;

  absl::Status Initialize(const JobCheckpoint& start);
  absl::Status Begin() override;

  // The last step counts once it has been learned from.
  uint64_t steps() const override {
    return progress_.steps() - (Remaining() == 0 && IsRoundDue() ? 1 : 0);
  }
  bool waits_for_data() const override { return false; }
  absl::Status Train(uint64_t last) override;
  absl::StatusOr<Update> Accept(absl::Span<const InputTensor>) override {
    return absl::FailedPreconditionError(
        "the job learns from rewards; step its model with `explore`, and "
        "report");
  }
  absl::Status Flush() override { return Gather(TimePoint::min()); }
  absl::StatusOr<JobCheckpoint> Snapshot() override;
  absl::StatusOr<std::string> ReasonToHold() override;

 private:
  api::Job& job() { return *record_.mutable_job(); }
  ExploringFeed& feed() { return place_.stepper->exploring_feed(); }
  int64_t Remaining() const {
    return static_cast<int64_t>(record_.job().total_steps() -
                                progress_.steps());
  }
  bool HasLearned() const { return algorithm_->revision() != first_weights_; }
  // A job that is shorter than a round still has one.
  bool IsRoundDue() const {
    return algorithm_->wanted() == 0 || (Remaining() == 0 && !HasLearned());
  }

  absl::Status MakeAlgorithm(const JobCheckpoint& start, bool is_new);
  absl::Status AddDemonstrations(const Arrays& recording);
  absl::Status Refill();
  absl::Status CheckModelRemains() const;

  absl::Status Gather(TimePoint deadline);
  absl::Status Take(const ReportedStep& step);
  absl::Status Learn(TimePoint deadline);
  void Allow();
  void Report();

  Explorations& explorations_;
  const TrainingContext context_;
  stored::Job& record_;
  MemoryBudget::Share share_;
  LearningProgress progress_;
  TransitionBuilder::Options shape_;
  std::unique_ptr<learn::Algorithm> algorithm_;
  PatientWorker worker_;
  bool is_in_round_ = false;
  uint64_t first_weights_ = 0;  // Their revision, if this run has had them.

  Explorations::Place place_;  // It has no stepper before Begin.
  std::optional<TransitionBuilder> builder_;
  std::optional<ExplorationReader> reader_;
  std::optional<ReplicaExchange> replicas_;  // Only on a shared store.
};

RewardLearner::~RewardLearner() {
  if (place_.stepper == nullptr) return;
  // Its end drops the steps that the log has yet to take, but a job that is
  // resumed refills its buffer from them. A replica's running job drops none.
  const bool is_paused = job().state() == api::JOB_STATE_RUNNING && !replicas_;
  if (algorithm_->remembers() > 0 &&
      (is_paused || job().state() == api::JOB_STATE_CANCELLED))
    explorations_.log()
        .Barrier(ExperienceLog::Reach::kThisReplica)
        .IgnoreError();
  explorations_.StopLeading(job());
}

absl::Status RewardLearner::Initialize(const JobCheckpoint& start) {
  const bool is_new = job().state() == api::JOB_STATE_UNSPECIFIED;
  RETURN_IF_ERROR(CheckModelRemains());
  // Before the algorithm, whose buffer may take what memory is left.
  MemoryBudget::Share reading(context_.memory);
  std::optional<Arrays> shown;
  if (!job().dataset().empty()) {
    ASSIGN_OR_RETURN(shown, context_.datasets.Read(job().dataset(), reading));
  }
  RETURN_IF_ERROR(MakeAlgorithm(start, is_new));
  for (const std::string& notice : algorithm_->notices())
    AddNotice(job(), notice);
  if (shown)
    RETURN_IF_ERROR(Within("the demonstrations", AddDemonstrations(*shown)));
  ASSIGN_OR_RETURN(
      place_.version,
      explorations_.Load(job(), algorithm_->policy(), algorithm_->revision()));
  job().set_exploring_version(place_.version->number());

  shape_.first_step = progress_.steps();
  builder_.emplace(shape_, [this](const auto& step) { return Take(step); });
  reader_.emplace(explorations_.log(), job());
  if (context_.store.shared() != nullptr)
    replicas_.emplace(context_.store, *reader_, job());
  return is_new ? absl::OkStatus() : Refill();
}

absl::Status RewardLearner::MakeAlgorithm(const JobCheckpoint& start,
                                          bool is_new) {
  const auto model = context_.catalog.StateOrBlank(job().model());
  ASSIGN_OR_RETURN(
      learn::Settings settings,
      LearningSettingsOf(job(), start.policy, model->record.settings()));
  if (const auto parent = model->versions.find(job().parent_version());
      parent != model->versions.end())
    settings.untrained = WasUploadedUntrained(*parent->second);
  ASSIGN_OR_RETURN(settings.critic, AttachedCritic(start.policy));
  stored::Learning& saved = *record_.mutable_learning();
  learn::Start from{start.policy, start.numbers};
  if (is_new) {
    // A policy whose own noise is of no use here gets the algorithm's.
    if (auto noisy = WithTrainersNoise(start.policy); noisy.ok()) {
      from.policy = *std::move(noisy);
    } else {
      AddNotice(job(),
                absl::StrFormat("It does not use its trainer's noise: %s.",
                                noisy.status().message()));
    }
    saved.set_action_port(settings.action_port);
  } else {
    settings.action_port = saved.action_port();
    saved.set_resumptions(saved.resumptions() + 1);
    from.revision = saved.resumptions() * kRevisionsPerRun;
    if (!saved.has_learned()) first_weights_ = from.revision;
  }

  constexpr int64_t kUsualBatch = 256;
  ASSIGN_OR_RETURN(auto plan, MakePlan(from.policy));
  ASSIGN_OR_RETURN(Backend * backend,
                   TrainingBackend(context_.devices, job().settings(), *plan,
                                   settings.batch_size.value_or(kUsualBatch)));
  job().set_device_description(backend->description());

  // The robots' latest steps get up to an eighth of what is free.
  const int64_t per_robot =
      TransitionBuilder::Options::For(*plan, settings.action_port)
          .BytesPerRobot();
  const int64_t robots =
      std::clamp<int64_t>(share_.room() / 8 / per_robot, 2, kMostRobots);
  RETURN_IF_ERROR(TakeTrainingMemory(share_, robots * per_robot));
  settings.max_bytes = share_.room();
  ASSIGN_OR_RETURN(algorithm_,
                   NewAlgorithm(job().settings().learning().algorithm(),
                                *backend, from, settings));
  ASSIGN_OR_RETURN(plan, MakePlan(algorithm_->policy()));
  shape_ = TransitionBuilder::Options::For(*plan, settings.action_port);
  shape_.max_robots = robots;
  return TakeTrainingMemory(share_, algorithm_->bytes());
}

absl::Status RewardLearner::AddDemonstrations(const Arrays& recording) {
  ASSIGN_OR_RETURN(
      const int64_t steps,
      ReadDemonstrations(recording, algorithm_->policy(), shape_.action_port,
                         [&](const auto& t) { return algorithm_->Add(t); }));
  AddNotice(job(), absl::StrFormat("It has %d demonstrated steps.", steps));
  return absl::OkStatus();
}

absl::Status RewardLearner::Refill() {
  const auto ignore = [](absl::Span<const LoggedRun>) {
    return absl::OkStatus();
  };
  // What an earlier run has had must not come as news.
  if (algorithm_->remembers() == 0)
    return replicas_ ? reader_->ReadNews(ignore) : absl::OkStatus();
  // A log that is behind costs only its latest steps.
  explorations_.log().Barrier(ExperienceLog::Reach::kThisReplica).IgnoreError();
  int64_t restored = 0;
  TransitionBuilder past(shape_, [&](const ReportedStep& step) {
    if (step.transition == nullptr) return absl::OkStatus();
    ++restored;
    return algorithm_->Restore(*step.transition);
  });
  if (context_.catalog.Find(job().model()).ok()) {
    RETURN_IF_ERROR(reader_->ReadPast(
        [&](absl::Span<const LoggedRun> runs) { return past.Add(runs); }));
  }
  AddNotice(job(), absl::StrFormat(
                       "It went on from step %d, with %d steps in its buffer.",
                       progress_.steps(),
                       std::min(restored, algorithm_->remembers())));
  return absl::OkStatus();
}

absl::Status RewardLearner::CheckModelRemains() const {
  const std::string& name = record_.job().model();
  const uint64_t expected = record_.expected_version();
  if (expected == 0 ||
      expected > context_.catalog.StateOrBlank(name)->record.deleted_through())
    return absl::OkStatus();
  return absl::NotFoundError(absl::StrFormat(
      "model %s has been deleted, so no session can explore it", Quote(name)));
}

absl::Status RewardLearner::Begin() {
  if (record_.expected_version() == 0) {
    RETURN_IF_ERROR(CreateModelIfAbsent(context_.catalog, context_.store,
                                        context_.devices, record_));
  }
  ASSIGN_OR_RETURN(place_, explorations_.Lead(job(), place_.version,
                                              algorithm_->remembers() > 0));
  Allow();
  return absl::OkStatus();
}

absl::Status RewardLearner::Train(uint64_t last) {
  RETURN_IF_ERROR(CheckModelRemains());
  const TimePoint end = Clock().Now() + kLearningSlice;
  do {
    if (!is_in_round_ ||
        feed().for_learner().BytesFor(Recorder::kStore) > kMostWaitingBytes) {
      RETURN_IF_ERROR(Gather(IsRoundDue() ? TimePoint::min() : end));
    }
    if (IsRoundDue()) {
      feed().Allow(0);
      RETURN_IF_ERROR(Learn(end));
    }
    Allow();
    Report();
  } while (steps() < last && Clock().Now() < end);
  return absl::OkStatus();
}

absl::Status RewardLearner::Gather(TimePoint deadline) {
  if (replicas_) deadline = std::min(deadline, replicas_->due());
  Recorder& recorder = feed().for_learner();
  const uint64_t before = progress_.steps();
  if (auto gathered = feed().TakeForLearner(deadline)) {
    RETURN_IF_ERROR(builder_->Add(*gathered));
    recorder.Return(std::move(gathered));
  }
  if (recorder.TakeDropped(Recorder::kStore) > 0) {
    AddNotice(job(),
              "Steps came faster than it could take them, and were lost.");
  }
  if (!replicas_) return absl::OkStatus();
  replicas_->NoteOwnSteps(static_cast<int64_t>(progress_.steps() - before),
                          feed().spent());
  return replicas_->Read(
      [this](absl::Span<const LoggedRun> runs) { return builder_->Add(runs); });
}

absl::Status RewardLearner::Take(const ReportedStep& step) {
  if (Remaining() == 0) return absl::OkStatus();
  if (step.transition != nullptr)
    RETURN_IF_ERROR(algorithm_->Add(*step.transition));
  progress_.Add(step, first_weights_);
  return absl::OkStatus();
}

absl::Status RewardLearner::Learn(TimePoint deadline) {
  RETURN_IF_ERROR(worker_.Run([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const bool ended, algorithm_->Learn([deadline] {
      return Clock().Now() >= deadline;
    }));
    is_in_round_ = !ended;
    return absl::OkStatus();
  }));
  if (is_in_round_) return absl::OkStatus();
  return place_.version->SetWeights(algorithm_->policy(),
                                    algorithm_->revision());
}

void RewardLearner::Allow() {
  const int64_t wanted = std::min(algorithm_->wanted(), Remaining());
  feed().Allow(replicas_ ? replicas_->Share(*algorithm_, wanted) : wanted);
}

void RewardLearner::Report() {
  progress_.Report(steps(), algorithm_->figures(), builder_->steps_seen());
}

absl::StatusOr<JobCheckpoint> RewardLearner::Snapshot() {
  Report();
  ASSIGN_OR_RETURN(std::vector<float> numbers, algorithm_->Numbers());
  JobCheckpoint checkpoint{algorithm_->policy(), std::move(numbers), record_};
  progress_.SaveTo(*checkpoint.record.mutable_learning());
  checkpoint.record.mutable_learning()->set_has_learned(HasLearned());
  return checkpoint;
}

absl::StatusOr<std::string> RewardLearner::ReasonToHold() {
  if (job().settings().publish().allow_worse()) return "";
  const auto model = context_.catalog.StateOrBlank(job().model());
  if (!model->exists()) return "";  // Publishing says so.
  ReturnsToMatch parent{job().parent_version(), /*is_start=*/true};
  if (parent.version == 0) {
    parent.version = model->record.active_version();
    const api::Provenance& origin =
        model->versions.at(parent.version)->record.provenance();
    const bool is_untrained = origin.settings().has_learning() &&
                              origin.parent_version() == 0 &&
                              origin.progress().step() == 0;
    parent.is_start = is_untrained || origin.job() == job().id();
  }
  ExperienceLog& log = explorations_.log();
  // Without the latest plain episodes, the job's own still decide.
  log.Barrier(ExperienceLog::Reach::kThisReplica).IgnoreError();
  ASSIGN_OR_RETURN(OutcomeHistory served, ReadOutcomes(log, job().model(), {}));
  for (const auto& [robot, returns] : served.versions[parent.version].returns)
    parent.plain.Merge(returns);
  return ReasonToHoldByReturns(progress_.episodes(), parent);
}

}  // namespace

LearnerFactory LearnerFactoryWith(Explorations& explorations) {
  return [&explorations](const TrainingContext& context, stored::Job& record,
                         const JobCheckpoint& start)
             -> absl::StatusOr<std::unique_ptr<Learner>> {
    if (!record.job().settings().has_learning())
      return MakeSupervisedLearner(context, record, start);
    auto learner =
        std::make_unique<RewardLearner>(explorations, context, record);
    RETURN_IF_ERROR(learner->Initialize(start));
    return learner;
  };
}

}  // namespace reflexd
