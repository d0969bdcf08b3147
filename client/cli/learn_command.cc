// `learn`.

#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/cli/job_start.h"
#include "client/cli/job_view.h"
#include "client/cli/model_settings.h"
#include "client/cli/output.h"
#include "client/cli/training_data.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

// The fields of LearningSettings, or else of TrainingSettings, that are options
// of the same name. The algorithm has the defaults.
constexpr FieldOption kLearningOptions[] = {
    {"gamma", "X", "The discount of a reward for each step that it lies ahead"},
    {"seed", "N", "Of the networks that it builds, and of its batches"},
    {"noise", "X", "The first standard deviation, in the action's units"},
    {"learning_rate", "X", "Of the optimizer"},
    {"batch_size", "N", "Steps in one update"},
    {"steps_per_round", "N", "Steps between two changes of the weights"},
    {"epochs", "N", "PPO: passes over each round's steps"},
    {"gae_lambda", "X", "PPO: how far advantages look ahead, from 0 to 1"},
    {"clip_range", "X", "PPO: how far a round may move a probability"},
    {"entropy_weight", "X", "PPO: the bonus for staying random"},
    {"updates_per_step", "X", "SAC: updates for each reported step"},
    {"buffer_steps", "N", "SAC: the size of the replay buffer"},
    {"checkpoint_every", "N", "In steps (default: every ten seconds)"},
    {"device", "auto|cpu|cuda", "Default: the server's"},
    {"precision", "fp32|tf32|bf16", "Of matrix products on a GPU"},
};

// One number, or one for each element, as a guard's bound is written.
absl::Status ParseElements(const std::string& text,
                           google::protobuf::RepeatedField<float>& values) {
  values.Clear();
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar("/,"))) {
    if (!absl::SimpleAtof(word, values.Add()) ||
        !std::isfinite(*values.rbegin())) {
      return Invalid(
          "%s is not a finite number; give one, or one for each element of "
          "the action, as in -1/-0.5/0",
          Quote(word));
    }
  }
  return absl::OkStatus();
}

class LearnCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Choice("--algorithm", {"ppo", "sac"},
                     "PPO suits simulators, and SAC needs fewer steps",
                     algorithm_);
    arguments.Value("--steps", "N", "End after this many reported steps",
                    Arguments::Count::kRequired,
                    [this](const std::string& text) {
                      RETURN_IF_ERROR(CheckCount(text));
                      return SetField("max_steps", text, settings());
                    });
    arguments.Text(
        "--from", "PATH",
        "Start from this JSON description, not from a served version",
        description_);
    arguments.ModelVersion(version_);
    DeclareAction(arguments);
    arguments.Text("--demonstrations", "PATH",
                   "SAC: a recording's .npz, with rewards, to learn from too",
                   demonstrations_);
    DeclareFields(arguments, kLearningOptions,
                  [this](const std::string& field, const std::string& text) {
                    return SetOption(field, text);
                  });
    DeclareFreezing(arguments, settings());
    DeclarePublishing(arguments);
    arguments.Flag("--detach",
                   "Print the job's id and return, once it takes experience",
                   detach_);
  }

  absl::Status Run(const Settings& settings) override {
    learning().set_algorithm(algorithm_ == "ppo" ? api::ALGORITHM_PPO
                                                 : api::ALGORITHM_SAC);
    request_.set_version(version_);
    if (!description_.empty()) {
      RETURN_IF_ERROR(ReadDescription(description_, request_).status());
    }
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    if (!demonstrations_.empty()) {
      ASSIGN_OR_RETURN(*request_.mutable_dataset(),
                       UploadRecording(server, demonstrations_));
      request_.set_owns_datasets(true);
    }
    request_.set_request_id(RandomRequestId());
    return FollowStartedJob(settings, server, request_,
                            server.Change<api::Job>(request_), detach_);
  }

 private:
  api::TrainingSettings& settings() { return *request_.mutable_settings(); }
  api::LearningSettings& learning() { return *settings().mutable_learning(); }

  absl::Status SetOption(const std::string& field, const std::string& text) {
    if (api::LearningSettings::descriptor()->FindFieldByName(field) != nullptr)
      return SetField(field, text, learning());
    if (field == "batch_size" || field == "epochs")
      RETURN_IF_ERROR(CheckCount(text));
    return SetField(field, text, settings());
  }

  void DeclareAction(Arguments& arguments) {
    const auto elements = [&](const char* name, const char* help,
                              google::protobuf::RepeatedField<float>* values) {
      arguments.Value(name, "X[/X...]", help, Arguments::Count::kOptional,
                      [values](const std::string& text) {
                        return ParseElements(text, *values);
                      });
    };
    elements("--action-min", "The least action, unless the policy has bounds",
             learning().mutable_action_min());
    elements("--action-max", "The greatest", learning().mutable_action_max());
    arguments.Switch("--discrete",
                     "The policy gives logits, and the action is an index",
                     [this](bool on) { learning().set_discrete(on); });
    elements("--residual",
             "SAC: freeze the policy, and learn a correction of at most this",
             learning().mutable_residual());
  }

  void DeclarePublishing(Arguments& arguments) {
    api::PublishPolicy* policy = settings().mutable_publish();
    DeclareHoldAndPeriod(arguments, settings());
    arguments.Switch("--allow-worse",
                     "Activate the version whatever its returns show",
                     [policy](bool on) { policy->set_allow_worse(on); });
  }

  api::StartJobRequest request_;
  std::string algorithm_;
  std::string description_;
  std::string demonstrations_;
  uint64_t version_ = 0;
  bool detach_ = false;
};

}  // namespace

std::unique_ptr<Command> NewLearnCommand() {
  return std::make_unique<LearnCommand>();
}

}  // namespace reflexd::cli
