// `normalization show`, `update`, `rollback`, `freeze` and `unfreeze`.

#include <cmath>
#include <cstdio>

#include "absl/strings/str_split.h"
#include "client/arrays/arrays.h"
#include "client/arrays/moments.h"
#include "client/cli/connection.h"
#include "client/cli/csv_arguments.h"
#include "client/cli/model_columns.h"
#include "client/cli/normalization_view.h"
#include "client/cli/output.h"
#include "client/cli/row_arrays.h"
#include "core/base/text.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using Count = Arguments::Count;

void DeclareLayer(Arguments& arguments, std::string& layer) {
  arguments.Text("--layer", "LAYER",
                 "The Standardize layer, if there are several", layer);
}

// Prints the reply to an update or a rollback, which `outcome` sums up.
template <typename Reply>
void PrintTried(bool json, bool dry_run, const Reply& reply,
                const std::string& outcome) {
  PrintReply(json, reply,
             dry_run
                 ? absl::StrFormat("dry run: version %d stays at revision %d",
                                   reply.version(), reply.revision())
                 : outcome);
  if (!json)
    PrintShift(dry_run ? "it would move" : "it moved", reply.action_shift());
}

void DeclareDryRun(Arguments& arguments, bool& dry_run) {
  arguments.Flag("--dry-run",
                 "Say how far the actions would move, and change nothing",
                 dry_run);
}

class ShowNormalizationCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    DeclareLayer(arguments, *request_.mutable_layer());
    arguments.Value("--revision", "N", "A revision other than the one in force",
                    Count::kOptional, NumberInto(revision_));
    arguments.ModelVersion(version_);
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    if (revision_) request_.set_revision(*revision_);
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    ASSIGN_OR_RETURN(const auto statistics,
                     server.Call<api::Normalization>(request_));
    PrintReply(settings.json, statistics, StatisticsText(statistics));
    if (!settings.json) PrintStatisticsInFull(statistics);
    return absl::OkStatus();
  }

 private:
  api::GetNormalizationRequest request_;
  std::optional<uint64_t> revision_;
  uint64_t version_ = 0;
};

// "0.5,-1" or "[0.5 -1]".
absl::Status ParseList(const std::string& text, std::vector<double>& values) {
  for (const absl::string_view word :
       absl::StrSplit(text, absl::ByAnyChar(" \t\r\n,[]"), absl::SkipEmpty())) {
    RETURN_IF_ERROR(ParseFinite(std::string(word), values.emplace_back()));
  }
  return absl::OkStatus();
}

// The arguments that say which samples to read, and how.
struct SampleFile {
  std::string path;
  std::string array;
  CsvArguments csv;

  void Declare(Arguments& arguments) {
    arguments.Value(
        "FILE", "",
        "Samples, one a row: .npy, .npz or CSV; - is standard input",
        Count::kOptional, [this](const std::string& text) {
          path = text == "-" ? "/dev/stdin" : text;
          return absl::OkStatus();
        });
    arguments.Text(
        "--array", "NAME",
        "Which array of an .npz; by default the one named as the layer's input",
        array);
    csv.Declare(arguments);
  }

  absl::StatusOr<arrays::Moments> Summarize(
      const api::ModelInfo& model, const api::Normalization& layer) const {
    const std::string mask_name = RowArrayName(model, "mask");
    arrays::Options options;
    if (!array.empty()) options.names = {array, mask_name};
    options.csv = csv.options(StandardizerColumns(model, layer.layer()));
    ASSIGN_OR_RETURN(const arrays::File file, arrays::Load(path, options));
    PrintNotices(file.notices);
    const std::string& name =
        array.empty() && file.arrays.contains(layer.input()) ? layer.input()
                                                             : array;
    ASSIGN_OR_RETURN(const arrays::Array* samples,
                     Within(Quote(path), file.Find(name)));
    const arrays::Array* mask = nullptr;
    if (file.arrays.size() > 1 && file.arrays.contains(mask_name)) {
      ASSIGN_OR_RETURN(mask, Within(Quote(path), file.Find(mask_name)));
    }
    return Within(Quote(path),
                  arrays::ComputeMoments(*samples, layer.mean_size(), mask));
  }
};

class UpdateNormalizationCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    file_.Declare(arguments);
    arguments.Flag("--gathered",
                   "Apply what the server has gathered from steps", gathered_);
    arguments.Value("--count", "N", "The rows behind --mean and --variance",
                    Count::kOptional, NumberInto(count_));
    arguments.Value("--mean", "LIST", "For each feature", Count::kOptional,
                    [this](const std::string& text) {
                      return ParseList(text, moments_.mean);
                    });
    arguments.Value("--variance", "LIST", "For each feature; unbiased",
                    Count::kOptional, [this](const std::string& text) {
                      return ParseList(text, moments_.variance);
                    });
    arguments.Choice("--rule", {"pooled", "batch-average"},
                     "How to merge; batch-average is RLtools' rule", rule_);
    arguments.Value("--prior-count", "N",
                    "What the present statistics weigh, in place of their own "
                    "count: rows, or batches; 0 discards them",
                    Count::kOptional, NumberInto(prior_count_));
    DeclareDryRun(arguments, dry_run_);
    DeclareLayer(arguments, *request_.mutable_layer());
    arguments.ModelVersion(version_);
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Check() const override {
    const int parts = count_.has_value() + !moments_.mean.empty() +
                      !moments_.variance.empty();
    if (!file_.path.empty() + gathered_ + (parts > 0) == 1 &&
        (parts == 0 || parts == 3)) {
      return absl::OkStatus();
    }
    return Invalid(
        "give either a FILE of samples, or --gathered, or all of --count, "
        "--mean and --variance");
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    request_.set_dry_run(dry_run_);
    request_.set_rule(rule_ == "pooled" ? api::RULE_POOLED
                                        : api::RULE_BATCH_AVERAGE);
    if (prior_count_) request_.set_prior_count(*prior_count_);
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    if (!file_.path.empty()) {
      ASSIGN_OR_RETURN(moments_, SummarizeFile(server));
    }
    if (gathered_) {
      request_.set_gathered(true);
    } else {
      api::Moments& sent = *request_.mutable_moments();
      sent.set_count(count_.value_or(moments_.count));
      sent.mutable_mean()->Add(moments_.mean.begin(), moments_.mean.end());
      sent.mutable_variance()->Add(moments_.variance.begin(),
                                   moments_.variance.end());
    }
    ASSIGN_OR_RETURN(const auto statistics,
                     server.Change<api::Normalization>(request_));
    // An older server does not know the field, and must not seem to.
    if (dry_run_ && !statistics.dry_run()) {
      return absl::UnimplementedError(absl::StrFormat(
          "the server is too old for --dry-run, and made revision %d; undo "
          "that with `normalization rollback`, and upgrade the server",
          statistics.revision()));
    }
    PrintTried(settings.json, dry_run_, statistics, StatisticsText(statistics));
    if (!settings.json) PrintNotices(statistics.notices());
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<arrays::Moments> SummarizeFile(
      const Connection& server) const {
    api::GetNormalizationRequest request;
    request.set_model(request_.model());
    request.set_version(version_);
    request.set_layer(request_.layer());
    ASSIGN_OR_RETURN(const auto present,
                     server.Call<api::Normalization>(request));
    ASSIGN_OR_RETURN(const api::ModelInfo model,
                     server.GetModel(request_.model(), present.version()));
    return file_.Summarize(model, present);
  }

  api::UpdateNormalizationRequest request_;
  SampleFile file_;
  bool gathered_ = false;
  bool dry_run_ = false;
  std::optional<double> count_;
  arrays::Moments moments_;
  std::string rule_ = "pooled";
  std::optional<double> prior_count_;
  uint64_t version_ = 0;
};

class RollbackNormalizationCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.Value("REVISION", "",
                    "The one to return to; 0 is what was uploaded",
                    Count::kRequired, NumberInto(revision_));
    DeclareDryRun(arguments, dry_run_);
    arguments.ModelVersion(version_);
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    request_.set_revision(revision_);
    request_.set_dry_run(dry_run_);
    ASSIGN_OR_RETURN(
        const auto response,
        MakeChange<api::RollbackNormalizationResponse>(settings, request_));
    PrintTried(
        settings.json, dry_run_, response,
        absl::StrFormat(
            "version %d is at revision %d, with the values of revision %d",
            response.version(), response.revision(), revision_));
    return absl::OkStatus();
  }

 private:
  api::RollbackNormalizationRequest request_;
  uint64_t revision_ = 0;
  bool dry_run_ = false;
  uint64_t version_ = 0;
};

class FreezeCommand : public Command {
 public:
  explicit FreezeCommand(bool undo) { request_.set_undo(undo); }

  void Declare(Arguments& arguments) override {
    arguments.ModelName(*request_.mutable_model());
    arguments.ModelVersion(version_);
    arguments.RequestId(*request_.mutable_request_id());
  }

  absl::Status Run(const Settings& settings) override {
    request_.set_version(version_);
    ASSIGN_OR_RETURN(
        const auto response,
        MakeChange<api::FreezeNormalizationResponse>(settings, request_));
    PrintReply(
        settings.json, response,
        absl::StrFormat("version %d is %s at revision %d", response.version(),
                        request_.undo() ? "unfrozen" : "frozen",
                        response.revision()));
    return absl::OkStatus();
  }

 private:
  api::FreezeNormalizationRequest request_;
  uint64_t version_ = 0;
};

}  // namespace

std::unique_ptr<Command> NewFreezeNormalizationCommand() {
  return std::make_unique<FreezeCommand>(/*undo=*/false);
}

std::unique_ptr<Command> NewUnfreezeNormalizationCommand() {
  return std::make_unique<FreezeCommand>(/*undo=*/true);
}

std::unique_ptr<Command> NewShowNormalizationCommand() {
  return std::make_unique<ShowNormalizationCommand>();
}

std::unique_ptr<Command> NewUpdateNormalizationCommand() {
  return std::make_unique<UpdateNormalizationCommand>();
}

std::unique_ptr<Command> NewRollbackNormalizationCommand() {
  return std::make_unique<RollbackNormalizationCommand>();
}

}  // namespace reflexd::cli
