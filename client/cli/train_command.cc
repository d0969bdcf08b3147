// `train`.

#include "client/cli/csv_arguments.h"
#include "client/cli/job_start.h"
#include "client/cli/job_view.h"
#include "client/cli/model_settings.h"
#include "client/cli/output.h"
#include "client/cli/training_data.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;

// The fields of TrainingSettings that are options of the same name.
constexpr FieldOption kTrainingOptions[] = {
    {"learning_rate", "X", "Default 0.001"},
    {"batch_size", "N",
     "Rows, or sequences for a model with state (default 32)"},
    {"epochs", "N", "Passes over the data (default 1)"},
    {"max_steps", "N", "End after this many optimizer steps"},
    {"accumulate", "N", "Batches to average for one step (default 1)"},
    {"window", "N", "Cut sequences into batches of this many steps"},
    {"weight_decay", "X", "Default 0.01 for adamw, and otherwise 0"},
    {"momentum", "X", "For sgd (default 0)"},
    {"beta1", "X", "Default 0.9"},
    {"beta2", "X", "Default 0.999"},
    {"epsilon", "X", "Default 1e-8"},
    {"huber_delta", "X", "Default 1"},
    {"clip_norm", "X", "Scale the gradients down to this norm"},
    {"warmup_steps", "N", "Raise the learning rate over this many steps"},
    {"validation_share", "X", "Hold out this share of the data"},
    {"validate_every", "N", "In steps (default: each epoch)"},
    {"checkpoint_every", "N", "In steps (default: every ten seconds)"},
    {"prior_count", "N", "See `normalization update`"},
    {"seed", "N", "Of the order, the split and dropout (default 0)"},
    {"device", "auto|cpu|cuda", "Default: the server's"},
    {"precision", "fp32|tf32|bf16", "Of matrix products on a GPU"},
};

class TrainCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Path("--data",
                   "An .npz with an array for each port, or a CSV table of "
                   "inputs and then targets",
                   data_);
    arguments.Loss("What to minimize", loss_);
    arguments.Choice("--optimizer", {"sgd", "adam", "adamw"}, "How",
                     optimizer_);
    DeclarePublishing(arguments);
    DeclareFields(arguments, kTrainingOptions,
                  [this](const std::string& field,
                         const std::string& text) -> absl::Status {
                    RETURN_IF_ERROR(SetField(field, text, settings()));
                    const bool counts =
                        field == "batch_size" || field == "epochs" ||
                        field == "accumulate" || field == "max_steps";
                    return counts ? CheckCount(text) : absl::OkStatus();
                  });
    arguments.Switch("--cosine", "Lower the learning rate to 0 along a cosine",
                     [this](bool on) { settings().set_cosine(on); });
    arguments.Switch("--no-shuffle", "Take the data in its own order",
                     [this](bool on) { settings().set_shuffle(!on); });
    DeclareWhatTrains(arguments);
    arguments.Text("--validation-data", "PATH", "Like --data, to validate on",
                   validation_data_);
    csv_.Declare(arguments);
    arguments.Text(
        "--from", "PATH",
        "Start from this JSON description, not from a served version",
        description_);
    arguments.ModelVersion(version_);
    arguments.Flag("--detach", "Print the job's id and return at once",
                   detach_);
  }

  absl::Status Check() const override {
    if (request_.settings().has_publish() && !publish_) {
      return Invalid(
          "--hold, --publish-every, --only-if-improved and --allow-worse go "
          "with --publish");
    }
    return absl::OkStatus();
  }

  absl::Status Run(const Settings& settings) override {
    CompleteRequest();
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    return FollowStartedJob(settings, server, request_, Start(server), detach_);
  }

 private:
  api::TrainingSettings& settings() { return *request_.mutable_settings(); }

  void DeclarePublishing(Arguments& arguments) {
    arguments.Flag("--publish", "Make the result the model's active version",
                   publish_);
    DeclareHoldAndPeriod(arguments, settings());

    arguments.Switch("--only-if-improved",
                     "Publish only a lower validation loss", [this](bool on) {
                       settings().mutable_publish()->set_only_if_improved(on);
                     });
    arguments.Switch(
        "--allow-worse",
        "Activate a version even if its loss is above its parent's",
        [this](bool on) { settings().mutable_publish()->set_allow_worse(on); });
  }

  void DeclareWhatTrains(Arguments& arguments) {
    DeclareFreezing(arguments, settings());
    arguments.Value("--output", "PORT",
                    "Train on this output's targets (default: all)",
                    Arguments::Count::kAny, [this](const std::string& text) {
                      return CheckUtf8(*settings().add_outputs() = text);
                    });
    arguments.Switch(
        "--train-initial-state", "Learn the initial state too",
        [this](bool on) { settings().set_train_initial_state(on); });
    arguments.Choice("--accumulate-statistics",
                     {"off", "pooled", "batch-average"},
                     "Update the Standardize layers from each batch", rule_);
  }

  void CompleteRequest() {
    api::Loss loss = {};
    api::Optimizer optimizer = {};
    api::Rule rule = {};
    std::ignore = api::Loss_Parse(EnumName("LOSS_", loss_), &loss);
    std::ignore =
        api::Optimizer_Parse(EnumName("OPTIMIZER_", optimizer_), &optimizer);
    std::ignore = api::Rule_Parse(EnumName("RULE_", rule_), &rule);
    settings().set_loss(loss);
    settings().set_optimizer(optimizer);
    settings().set_accumulate_statistics(rule);
    if (publish_) settings().mutable_publish();
    request_.set_version(version_);
    request_.set_owns_datasets(true);
  }

  absl::StatusOr<api::ModelInfo> ModelToTrain(const Connection& server) {
    if (description_.empty())
      return server.GetModel(request_.model(), version_);
    return ReadDescription(description_, request_);
  }

  absl::StatusOr<api::Job> Start(const Connection& server) {
    ASSIGN_OR_RETURN(const api::ModelInfo model, ModelToTrain(server));
    ASSIGN_OR_RETURN(
        *request_.mutable_dataset(),
        UploadTrainingData(server, data_, csv_.options(), model, settings()));
    if (!validation_data_.empty()) {
      ASSIGN_OR_RETURN(*request_.mutable_validation_dataset(),
                       UploadTrainingData(server, validation_data_,
                                          csv_.options(), model, settings()));
    }
    request_.set_request_id(RandomRequestId());
    return server.Change<api::Job>(request_);
  }

  api::StartJobRequest request_;
  std::string data_;
  std::string validation_data_;
  std::string description_;
  std::string loss_ = "mse";
  std::string optimizer_ = "adam";
  std::string rule_ = "off";
  CsvArguments csv_;
  uint64_t version_ = 0;
  bool publish_ = false;
  bool detach_ = false;
};

}  // namespace

std::unique_ptr<Command> NewTrainCommand() {
  return std::make_unique<TrainCommand>();
}

}  // namespace reflexd::cli
