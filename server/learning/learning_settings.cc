#include "server/learning/learning_settings.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "server/models/action_port.h"
#include "server/training/training_settings.h"

namespace reflexd {
namespace {

absl::Status CheckOnlyHas(const google::protobuf::Message& message,
                          const std::set<std::string>& names,
                          const char* algorithm) {
  if (!message.GetReflection()->GetUnknownFields(message).empty())
    return Invalid("this server does not know one of the settings; upgrade it");
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  message.GetReflection()->ListFields(message, &fields);
  for (const auto* field : fields) {
    const std::string name(field->name());
    if (names.contains(name)) continue;
    return Invalid("the setting '%s' means nothing to %s; leave it out", name,
                   algorithm);
  }
  return absl::OkStatus();
}

absl::Status CheckSuitsAlgorithm(const api::Job& job) {
  const api::TrainingSettings& given = job.settings();
  const api::Algorithm algorithm = given.learning().algorithm();
  if (algorithm != api::ALGORITHM_PPO && algorithm != api::ALGORITHM_SAC)
    return Invalid("learning from rewards needs an algorithm: PPO or SAC");
  if (given.max_steps() == 0) {
    return Invalid(
        "learning from rewards needs max_steps (--steps): the reported steps "
        "after which the job ends");
  }
  const bool is_ppo = algorithm == api::ALGORITHM_PPO;
  if (!job.validation_dataset().empty() || given.publish().only_if_improved()) {
    return Invalid(
        "a job that learns from rewards is judged by its returns, and has no "
        "validation; leave that out");
  }
  if (is_ppo && !job.dataset().empty()) {
    return Invalid(
        "PPO learns only from its own steps; use SAC for demonstrations, or "
        "imitate them first with `reflexctl train`");
  }
  std::set<std::string> general = {
      "learning", "max_steps", "learning_rate", "batch_size",
      "seed",     "publish",   "frozen_layers", "checkpoint_every",
      "device",   "precision"};
  std::set<std::string> own = {"algorithm",      "action_min", "action_max",
                               "discrete",       "gamma",      "noise",
                               "steps_per_round"};
  if (is_ppo) {
    general.insert("epochs");
    own.insert({"gae_lambda", "clip_range", "entropy_weight"});
  } else {
    own.insert({"residual", "updates_per_step", "buffer_steps"});
  }
  RETURN_IF_ERROR(CheckOnlyHas(given, general, is_ppo ? "PPO" : "SAC"));
  return CheckOnlyHas(given.learning(), own, is_ppo ? "PPO" : "SAC");
}

}  // namespace

absl::StatusOr<learn::Settings> LearningSettingsOf(
    const api::Job& job, const Graph& policy, const api::ModelSettings& model) {
  RETURN_IF_ERROR(CheckSuitsAlgorithm(job));
  const api::TrainingSettings& general = job.settings();
  const api::LearningSettings& own = general.learning();
  ASSIGN_OR_RETURN(const TrainerSettings trainer, TrainerSettingsOf(general));
  learn::Settings settings{
      .total_steps = static_cast<int64_t>(general.max_steps()),
      .action_min = {own.action_min().begin(), own.action_min().end()},
      .action_max = {own.action_max().begin(), own.action_max().end()},
      .residual = {own.residual().begin(), own.residual().end()},
      .discrete = own.discrete(),
      .untrained = job.parent_version() == 0,
      .frozen = trainer.frozen,
      .seed = general.seed(),
      .precision = trainer.precision};
  ASSIGN_OR_RETURN(
      settings.action_port,
      Within("the policy", FindActionPort(policy, model.action_output())));
  if (general.has_learning_rate())
    settings.learning_rate = general.learning_rate();
  if (general.batch_size() != 0) settings.batch_size = general.batch_size();
  if (general.epochs() != 0) settings.epochs = general.epochs();
  if (own.has_gamma()) settings.gamma = own.gamma();
  if (own.has_noise()) settings.noise = own.noise();
  if (own.has_steps_per_round())
    settings.steps_per_round = own.steps_per_round();
  if (own.has_gae_lambda()) settings.gae_lambda = own.gae_lambda();
  if (own.has_clip_range()) settings.clip_range = own.clip_range();
  if (own.has_entropy_weight()) settings.entropy_weight = own.entropy_weight();
  if (own.has_updates_per_step())
    settings.updates_per_step = own.updates_per_step();
  if (own.has_buffer_steps())
    settings.buffer_steps = std::min<uint64_t>(own.buffer_steps(), INT64_MAX);
  return settings;
}

absl::StatusOr<std::unique_ptr<learn::Algorithm>> NewAlgorithm(
    api::Algorithm algorithm, Backend& backend, const learn::Start& start,
    const learn::Settings& settings) {
  auto made = algorithm == api::ALGORITHM_PPO
                  ? learn::NewPpo(backend, start, settings)
                  : learn::NewSac(backend, start, settings);
  constexpr char kFlag[] = "--max-training-bytes";
  const absl::string_view error = made.status().message();
  if (!absl::IsResourceExhausted(made.status()) ||
      absl::StrContains(error, kFlag))
    return made;
  return absl::ResourceExhaustedError(
      absl::StrCat(error, ", or raise ", kFlag));
}

}  // namespace reflexd
