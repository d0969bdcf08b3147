#include "server/training/training_settings.h"

#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {

// The API's enums have the core's order, after their unspecified value. The
// casts here and in lifecycle/analysis.cc rely on that.
static_assert(Loss::Kind{api::LOSS_MSE - 1} == Loss::Kind::kMse);
static_assert(Loss::Kind{api::LOSS_HUBER - 1} == Loss::Kind::kHuber);
static_assert(Loss::Kind{api::LOSS_CROSS_ENTROPY - 1} ==
              Loss::Kind::kCrossEntropy);
static_assert(Loss::Kind{api::Loss_MAX - 1} == Loss::Kind::kGaussianNll);
static_assert(OptimizerSettings::Kind{api::OPTIMIZER_SGD - 1} ==
              OptimizerSettings::Kind::kSgd);
static_assert(OptimizerSettings::Kind{api::OPTIMIZER_ADAM - 1} ==
              OptimizerSettings::Kind::kAdam);
static_assert(OptimizerSettings::Kind{api::Optimizer_MAX - 1} ==
              OptimizerSettings::Kind::kAdamW);

absl::StatusOr<TrainerSettings> TrainerSettingsOf(
    const api::TrainingSettings& given) {
  if (!api::Loss_IsValid(given.loss()) ||
      !api::Optimizer_IsValid(given.optimizer()) ||
      !api::Rule_IsValid(given.accumulate_statistics()) ||
      !given.GetReflection()->GetUnknownFields(given).empty()) {
    return Invalid("this server does not know one of the settings; upgrade it");
  }
  constexpr uint64_t kMostSteps = uint64_t{1} << 48;
  if (std::max(given.warmup_steps(), given.max_steps()) > kMostSteps) {
    return Invalid("a job may have up to 2^48 steps");
  }
  TrainerSettings settings;
  if (given.loss() != 0)
    settings.loss.kind = static_cast<Loss::Kind>(given.loss() - 1);
  if (given.has_huber_delta()) settings.loss.huber_delta = given.huber_delta();
  settings.loss.outputs = {given.outputs().begin(), given.outputs().end()};

  OptimizerSettings& optimizer = settings.optimizer;
  if (given.optimizer() != 0)
    optimizer.kind =
        static_cast<OptimizerSettings::Kind>(given.optimizer() - 1);
  if (given.optimizer() == api::OPTIMIZER_ADAMW) optimizer.weight_decay = 0.01;
  if (given.has_weight_decay()) optimizer.weight_decay = given.weight_decay();
  optimizer.momentum = given.momentum();
  if (given.has_beta1()) optimizer.beta1 = given.beta1();
  if (given.has_beta2()) optimizer.beta2 = given.beta2();
  if (given.has_epsilon()) optimizer.epsilon = given.epsilon();
  if (given.has_learning_rate()) settings.learning_rate = given.learning_rate();
  settings.clip_norm = given.clip_norm();
  settings.warmup_steps = static_cast<int64_t>(given.warmup_steps());

  if (given.batch_size() != 0) settings.batch_size = given.batch_size();
  settings.seed = given.seed();
  settings.frozen = {given.frozen_layers().begin(),
                     given.frozen_layers().end()};
  settings.train_initial_state = given.train_initial_state();
  if (given.accumulate_statistics() != api::RULE_UNSPECIFIED) {
    settings.accumulate_statistics =
        given.accumulate_statistics() == api::RULE_POOLED
            ? UpdateRule::kPooled
            : UpdateRule::kBatchAverage;
  }
  if (given.has_prior_count()) settings.prior_count = given.prior_count();
  if (!given.precision().empty()) {
    ASSIGN_OR_RETURN(settings.precision, ParsePrecision(given.precision()));
  }

  return settings;
}

absl::StatusOr<Backend*> TrainingBackend(Devices& devices,
                                         const api::TrainingSettings& settings,
                                         const Plan& plan, int64_t batch_rows) {
  std::optional<DeviceChoice> device;
  if (!settings.device().empty()) {
    ASSIGN_OR_RETURN(device, ParseDeviceChoice(settings.device()));
  } else if (!settings.precision().empty() && settings.precision() != "fp32") {
    device = DeviceChoice::kCuda;
  }
  return devices.ForTraining(device, static_cast<double>(plan.work_per_row) *
                                         static_cast<double>(batch_rows));
}

absl::StatusOr<std::unique_ptr<Trainer>> TrainerWithin(
    MemoryBudget::Share& share, Backend& backend, Graph graph,
    TrainerSettings settings) {
  settings.max_bytes = share.room();
  auto trainer = Trainer::Create(backend, std::move(graph), settings);
  if (absl::IsResourceExhausted(trainer.status())) {
    return absl::ResourceExhaustedError(
        std::string(trainer.status().message()) +
        ", or raise --max-training-bytes");
  }
  RETURN_IF_ERROR(trainer.status());
  RETURN_IF_ERROR(TakeTrainingMemory(share, (*trainer)->bytes()));
  return trainer;
}

absl::Status TakeTrainingMemory(MemoryBudget::Share& share, int64_t bytes) {
  if (share.Grow(bytes).ok()) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "this needs %s of training memory, and %s is left; send less, wait for a "
      "job to end, or raise --max-training-bytes",
      FormatBytes(bytes), FormatBytes(share.room())));
}

}  // namespace reflexd
