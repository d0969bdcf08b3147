#include "server/training/supervised_learner.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>
#include <utility>

#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/train/epochs.h"
#include "server/training/parent_comparison.h"
#include "server/training/training_settings.h"

namespace reflexd {
namespace {

constexpr std::chrono::milliseconds kTrainingSlice(50);

std::vector<int64_t> AllSequences(const Dataset& data) {
  std::vector<int64_t> all(data.sequences());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// Steps run on a thread of idle priority, which may be starved for long, so
// whatever others may wait for is done on the calling thread.
class SupervisedLearner final : public Learner {
 public:
  SupervisedLearner(const TrainingContext& context, stored::Job& record)
      : context_(context),
        record_(record),
        share_(context.memory),
        comparison_(context.catalog, context.devices, context.memory) {}

  absl::Status Initialize(const JobCheckpoint& start);

  uint64_t steps() const override { return trainer_->steps(); }
  bool waits_for_data() const override { return !data_; }
  absl::Status Train(uint64_t last) override;
  absl::StatusOr<Update> Accept(absl::Span<const InputTensor> tensors) override;
  absl::Status Flush() override;
  absl::StatusOr<JobCheckpoint> Snapshot() override;
  absl::StatusOr<std::string> ReasonToHold() override;

 private:
  api::Job& job() { return *record_.mutable_job(); }
  absl::StatusOr<Dataset> ReadDataset(const std::string& id, const Loss& loss);
  absl::Status SizeBatches(TrainerSettings& settings);
  absl::Status PlanSteps(TrainerSettings& settings);
  void NoteIdleSettings();
  void ChooseDataToCompareOn();
  absl::StatusOr<double> TrainOn(Dataset batch, const std::string& digest);
  // In steps, or 0 without validation data.
  uint64_t ValidationPeriod();
  absl::Status ValidateIfDue();
  // Does nothing without validation data, or twice at one step.
  absl::Status Validate();
  void Note(const Trainer::Report& report);
  void Report();
  absl::Status Compute(const std::function<absl::Status()>& work);

  const TrainingContext context_;
  stored::Job& record_;
  MemoryBudget::Share share_;
  ThreadPool worker_{"reflexd-train", 1, ThreadPool::Priority::kIdle};
  std::shared_ptr<const Plan> plan_;
  std::optional<Dataset> data_;
  std::optional<Dataset> validation_data_;
  std::optional<Epochs> epochs_;
  std::vector<int64_t> validation_sequences_;
  std::unique_ptr<Trainer> trainer_;
  ParentComparison comparison_;
  std::optional<uint64_t> validated_step_;
  uint32_t fed_batches_ = 0;  // Since the last step.

  // Sums over the steps since the last report.
  Trainer::Report unreported_;
  int64_t unreported_steps_ = 0;
  TimePoint reported_at_;
};

absl::Status SupervisedLearner::Compute(
    const std::function<absl::Status()>& work) {
  const auto task = std::make_shared<std::packaged_task<absl::Status()>>(work);
  std::future<absl::Status> result = task->get_future();
  worker_.Post([task] { (*task)(); });
  return result.get();
}

absl::StatusOr<Dataset> SupervisedLearner::ReadDataset(const std::string& id,
                                                       const Loss& loss) {
  ASSIGN_OR_RETURN(Arrays arrays, context_.datasets.Read(id, share_));
  std::vector<std::string> notices;
  ASSIGN_OR_RETURN(Dataset data,
                   Dataset::From(std::move(arrays), *plan_, loss, notices));
  for (const std::string& notice : notices) AddNotice(job(), notice);
  // Resets and weights for each row, three lists of the sequences, and where
  // the recorded states apply.
  RETURN_IF_ERROR(TakeTrainingMemory(
      share_,
      data.sequences() * (8 * data.steps() + 24) +
          std::ssize(data.given_states()) * int64_t{sizeof(GivenState)}));
  return data;
}

absl::Status SupervisedLearner::SizeBatches(TrainerSettings& settings) {
  const int64_t window = job().settings().window();
  const bool recurrent = plan_->state_size() > 0;
  if (!data_) {
    if (recurrent && window == 0) {
      return Invalid(
          "a live job on a model with state needs a window: the most steps in "
          "a batch");
    }
    settings.window = recurrent ? window : 1;
    return absl::OkStatus();
  }
  settings.batch_size = std::min(settings.batch_size, data_->sequences());
  settings.window =
      window == 0 ? data_->steps() : std::min(window, data_->steps());
  return absl::OkStatus();
}

absl::Status SupervisedLearner::PlanSteps(TrainerSettings& settings) {
  const api::TrainingSettings& given = job().settings();
  uint64_t total = given.max_steps();
  if (given.validation_share() != 0 && (validation_data_ || !data_)) {
    return Invalid(
        "a validation share needs a dataset to split, and no validation "
        "dataset beside it");
  }
  if (data_) {
    const bool has_norm = std::ranges::any_of(
        plan_->graph->nodes(),
        [](const Node& node) { return node.layer->type() == "batch_norm"; });
    ASSIGN_OR_RETURN(
        epochs_,
        Epochs::Create(*data_,
                       {.batch_size = settings.batch_size,
                        .window = settings.window,
                        .accumulate = std::max(given.accumulate(), 1U),
                        .validation_share = given.validation_share(),
                        .shuffle = !given.has_shuffle() || given.shuffle(),
                        .seed = given.seed(),
                        .drop_lone_row = has_norm && settings.batch_size > 1}));
    job().set_steps_per_epoch(epochs_->steps_per_epoch());
    const uint64_t by_epochs =
        job().steps_per_epoch() * std::max(given.epochs(), 1U);
    if (total == 0 || (given.epochs() != 0 && by_epochs < total))
      total = by_epochs;
    validation_sequences_ = epochs_->held_out();
  } else if (given.epochs() != 0) {
    return Invalid("a live job has no epochs; give it max_steps, or a dataset");
  }
  if (validation_data_) validation_sequences_ = AllSequences(*validation_data_);
  if (given.publish().only_if_improved() && validation_sequences_.empty()) {
    return Invalid(
        "publishing only improvements needs a validation share or a validation "
        "dataset");
  }
  if (given.cosine() && total == 0)
    return Invalid("a live job needs max_steps for a cosine schedule");
  job().set_total_steps(total);
  if (given.cosine()) settings.cosine_steps = static_cast<int64_t>(total);
  return absl::OkStatus();
}

absl::Status SupervisedLearner::Initialize(const JobCheckpoint& start) {
  ASSIGN_OR_RETURN(TrainerSettings settings,
                   TrainerSettingsOf(job().settings()));
  const bool is_new = job().state() == api::JOB_STATE_UNSPECIFIED;
  ASSIGN_OR_RETURN(plan_, MakePlan(start.policy));
  if (!job().dataset().empty()) {
    ASSIGN_OR_RETURN(data_, ReadDataset(job().dataset(), settings.loss));
  }
  if (!job().validation_dataset().empty()) {
    ASSIGN_OR_RETURN(
        validation_data_,
        Within("the validation data",
               ReadDataset(job().validation_dataset(), settings.loss)));
  }
  RETURN_IF_ERROR(SizeBatches(settings));
  RETURN_IF_ERROR(PlanSteps(settings));
  ASSIGN_OR_RETURN(
      Backend * backend,
      TrainingBackend(
          context_.devices, job().settings(), *plan_,
          std::min(settings.batch_size, int64_t{1} << 30) * settings.window));
  job().set_device_description(backend->description());
  if (is_new)
    record_.set_history_stride(
        std::max<uint64_t>(job().total_steps() / (kHistoryPoints / 2), 1));
  reported_at_ = Clock().Now();
  ASSIGN_OR_RETURN(trainer_,
                   TrainerWithin(share_, *backend, start.policy, settings));
  if (data_ &&
      settings.batch_size * settings.window < trainer_->fewest_rows()) {
    return Invalid(
        "batch norm cannot train on batches of one row; use larger ones, or "
        "freeze it");
  }
  NoteIdleSettings();
  ChooseDataToCompareOn();
  comparison_.StartFrom(start.policy, is_new && job().parent_version() != 0);
  if (is_new) return absl::OkStatus();
  return trainer_->Resume({start.policy, start.numbers,
                           static_cast<int64_t>(job().checkpoint_step()),
                           static_cast<int64_t>(record_.updates()),
                           record_.first_loss(), record_.checkpoint_loss()});
}

void SupervisedLearner::ChooseDataToCompareOn() {
  if (!ParentComparison::IsWanted(job())) return;
  const int64_t batch_size = trainer_->settings().batch_size;
  if (!validation_sequences_.empty()) {
    comparison_.UseDataset(validation_data_ ? *validation_data_ : *data_,
                           validation_sequences_, batch_size);
  } else if (data_) {
    comparison_.UseDataset(*data_, AllSequences(*data_), batch_size);
  }
}

void SupervisedLearner::NoteIdleSettings() {
  const api::TrainingSettings& s = job().settings();
  const bool sgd = s.optimizer() == api::OPTIMIZER_SGD;
  const bool stateless = plan_->state_size() == 0;
  const std::pair<bool, const char*> idle[] = {
      {sgd && (s.has_beta1() || s.has_beta2() || s.has_epsilon()),
       "SGD has no betas and no epsilon"},
      {s.has_huber_delta() && s.loss() != api::LOSS_HUBER,
       "only Huber's loss has a delta"},
      {stateless && (s.window() != 0 || s.train_initial_state()),
       "the model has no state"},
      {s.validate_every() != 0 && validation_sequences_.empty(),
       "there is no validation data"}};
  for (const auto& [given, why] : idle) {
    if (given)
      AddNotice(job(), absl::StrFormat("A setting has no effect: %s.", why));
  }
}

void SupervisedLearner::Note(const Trainer::Report& report) {
  unreported_.learning_rate = report.learning_rate;
  if (report.rows > 0) {
    unreported_.loss += report.loss;
    unreported_.gradient_norm += report.gradient_norm;
    unreported_.rows += report.rows;
    ++unreported_steps_;
  }
  if (steps() % record_.history_stride() == 0) Report();
}

void SupervisedLearner::Report() {
  api::Progress& progress = *job().mutable_progress();
  progress.set_step(steps());
  if (unreported_steps_ == 0) return;
  const TimePoint now = Clock().Now();
  const auto count = static_cast<double>(std::exchange(unreported_steps_, 0));
  const std::chrono::duration<double> time =
      now - std::exchange(reported_at_, now);
  progress.set_loss(unreported_.loss / count);
  progress.set_gradient_norm(unreported_.gradient_norm / count);
  progress.set_learning_rate(unreported_.learning_rate);
  progress.set_rows_per_second(static_cast<double>(unreported_.rows) /
                               std::max(time.count(), 1e-9));
  unreported_ = {};
  AddToHistory(record_, progress);
}

absl::Status SupervisedLearner::Train(uint64_t last) {
  if (const uint64_t period = ValidationPeriod(); period != 0 && period < last)
    last = std::min(last, (steps() / period + 1) * period);
  const auto slice = [&]() -> absl::Status {
    const TimePoint end = Clock().Now() + kTrainingSlice;
    do {
      ASSIGN_OR_RETURN(const Trainer::Report report, epochs_->Step(*trainer_));
      Note(report);
    } while (steps() < last && Clock().Now() < end);
    Report();
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(Compute(slice));
  return ValidateIfDue();
}

absl::StatusOr<Learner::Update> SupervisedLearner::Accept(
    absl::Span<const InputTensor> tensors) {
  if (data_) {
    return absl::FailedPreconditionError(
        "the job trains on a dataset; start one without to feed it");
  }
  const TrainerSettings& settings = trainer_->settings();
  MemoryBudget::Share share(context_.memory);
  ASSIGN_OR_RETURN(Arrays arrays,
                   ArraysOfBatch(tensors, *plan_->graph, settings.loss, share));
  const std::string digest = DigestOf(arrays);
  std::vector<std::string> notices;
  ASSIGN_OR_RETURN(const Dataset data, Dataset::From(std::move(arrays), *plan_,
                                                     settings.loss, notices));
  if (data.sequences() > settings.batch_size ||
      data.steps() > settings.window ||
      data.sequences() * data.steps() < trainer_->fewest_rows()) {
    return Invalid(
        "the batch has %d sequences of %d steps; the job takes up to %d of %d, "
        "and at least %d rows",
        data.sequences(), data.steps(), settings.batch_size, settings.window,
        trainer_->fewest_rows());
  }
  for (const std::string& notice : notices) AddNotice(job(), notice);
  return Update(
      [this, digest,
       batch = data.Take(AllSequences(data), 0, data.steps())]() mutable {
        return TrainOn(std::move(batch), digest);
      });
}

absl::StatusOr<double> SupervisedLearner::TrainOn(Dataset batch,
                                                  const std::string& digest) {
  job().set_data_sha256(Sha256Hex(job().data_sha256() + digest));
  if (ParentComparison::IsWanted(job()) && !validation_data_)
    comparison_.AddBatch(batch);
  const double before = trainer_->summed_loss();
  RETURN_IF_ERROR(Compute([&] {
    return trainer_->Accumulate(std::move(batch), /*continues=*/false);
  }));
  const double loss = trainer_->summed_loss() - before;
  if (++fed_batches_ >= job().settings().accumulate()) {
    RETURN_IF_ERROR(Flush());
    RETURN_IF_ERROR(ValidateIfDue());
  }
  return loss;
}

absl::Status SupervisedLearner::Flush() {
  if (std::exchange(fed_batches_, 0) == 0) return absl::OkStatus();
  return Compute([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const Trainer::Report report, trainer_->Step());
    Note(report);
    Report();
    return absl::OkStatus();
  });
}

uint64_t SupervisedLearner::ValidationPeriod() {
  if (validation_sequences_.empty()) return 0;
  const uint64_t every = job().settings().validate_every();
  return every != 0 ? every : job().steps_per_epoch();
}

absl::Status SupervisedLearner::ValidateIfDue() {
  const uint64_t period = ValidationPeriod();
  return period != 0 && steps() % period == 0 ? Validate() : absl::OkStatus();
}

absl::Status SupervisedLearner::Validate() {
  if (validation_sequences_.empty() || validated_step_ == steps())
    return absl::OkStatus();
  validated_step_ = steps();
  ASSIGN_OR_RETURN(
      const double loss,
      trainer_->Evaluate(validation_data_ ? *validation_data_ : *data_,
                         validation_sequences_));
  job().mutable_progress()->set_validation_loss(loss);
  if (!job().history().empty() && job().history().rbegin()->step() == steps()) {
    job().mutable_history()->rbegin()->set_validation_loss(loss);
  }
  return absl::OkStatus();
}

absl::StatusOr<JobCheckpoint> SupervisedLearner::Snapshot() {
  RETURN_IF_ERROR(Validate());
  ASSIGN_OR_RETURN(TrainerState state, trainer_->Snapshot());
  JobCheckpoint checkpoint{std::move(state.graph), std::move(state.numbers),
                           record_};
  checkpoint.record.set_updates(state.updates);
  checkpoint.record.set_first_loss(state.first_loss);
  checkpoint.record.set_checkpoint_loss(state.loss);
  // Fed batches do not outlive this run, so their verdict goes with the
  // weights.
  if (comparison_.has_batches())
    RETURN_IF_ERROR(comparison_.Measure(*trainer_, checkpoint.record));
  return checkpoint;
}

absl::StatusOr<std::string> SupervisedLearner::ReasonToHold() {
  constexpr double kFarWorse = 100;
  constexpr double kNegligibleLoss = 0.01;
  if (!record_.finishing() &&
      record_.checkpoint_loss() >
          kFarWorse *
              std::max(std::abs(record_.first_loss()), kNegligibleLoss)) {
    return "the loss is a hundred times what it was at first";
  }
  if (!comparison_.has_batches())
    RETURN_IF_ERROR(comparison_.Measure(*trainer_, record_));
  return ParentComparison::Verdict(record_);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Learner>> MakeSupervisedLearner(
    const TrainingContext& context, stored::Job& record,
    const JobCheckpoint& start) {
  auto learner = std::make_unique<SupervisedLearner>(context, record);
  RETURN_IF_ERROR(learner->Initialize(start));
  return learner;
}

}  // namespace reflexd
