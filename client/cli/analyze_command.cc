// `analyze`.

#include <algorithm>

#include "client/cli/analysis_view.h"
#include "client/cli/connection.h"
#include "client/cli/csv_arguments.h"
#include "client/cli/model_columns.h"
#include "client/cli/output.h"
#include "client/cli/row_arrays.h"
#include "client/cli/values.h"
#include "core/base/text.h"
#include "core/graph/tensor.h"

namespace reflexd::cli {
namespace {

namespace api = ::reflex::v1;
using Tensors = google::protobuf::RepeatedPtrField<api::Tensor>;

constexpr int64_t kMaxAnalyzedArray = int64_t{1} << 24;
constexpr const char* kRowArrays[] = {"mask", "resets", "weights"};

absl::Status AddTypedValues(const std::string& text, Tensors& tensors) {
  ASSIGN_OR_RETURN(const auto ports, ParseValues(text));
  for (const auto& [name, values] : ports) {
    api::Tensor& tensor = *tensors.Add();
    tensor.set_name(name);
    tensor.mutable_values()->Add(values.begin(), values.end());
  }
  return absl::OkStatus();
}

absl::Status AddArray(const std::string& name, const arrays::Array& array,
                      const Shape& shape, Tensors& tensors) {
  if (array.size() > kMaxAnalyzedArray) {
    return Invalid("it has more than %d values for %s; save fewer rows",
                   kMaxAnalyzedArray, Quote(name));
  }
  std::vector<double> values(array.size());
  array.Read(0, absl::MakeSpan(values));
  api::Tensor& tensor = *tensors.Add();
  tensor.set_name(name);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  tensor.mutable_values()->Add(values.begin(), values.end());
  return absl::OkStatus();
}

class AnalyzeCommand : public Command {
 public:
  void Declare(Arguments& arguments) override {
    using enum Arguments::Count;
    arguments.ModelName(*request_.mutable_model());
    arguments.ModelVersion(version_);
    arguments.Value("--input", "VALUES",
                    "An observation, as for `step`; gives the activations",
                    kAny, [this](const std::string& text) {
                      return AddTypedValues(text, *request_.mutable_inputs());
                    });
    arguments.Value("--target", "VALUES",
                    "What the output should be; gives the gradients", kAny,
                    [this](const std::string& text) {
                      return AddTypedValues(text, *request_.mutable_targets());
                    });
    arguments.Text("--data", "FILE",
                   "An .npz or a CSV of inputs and any targets by port, or a "
                   "table of the only input",
                   data_);
    csv_.Declare(arguments);
    arguments.Loss("What the gradients are of", loss_);
    arguments.Value("--baseline", "VERSION", "A version to compare with",
                    kOptional, [this](const std::string& text) {
                      RETURN_IF_ERROR(ParseUnsigned(text, baseline_));
                      return baseline_ > 0 ? absl::OkStatus()
                                           : Invalid("versions count from 1");
                    });
    arguments.Value("--layer", "NAME",
                    "Report only these; encoder* names all that start so", kAny,
                    [this](const std::string& text) {
                      request_.add_layers(text);
                      return CheckUtf8(text);
                    });
    arguments.Switch("--values", "Print the numbers themselves too, as JSON",
                     [this](bool on) { request_.set_return_values(on); });
  }

  absl::Status Check() const override {
    if (!data_.empty() && request_.inputs_size() > 0) {
      return Invalid("give --input or --data, not both");
    }
    if (request_.targets_size() > 0 && request_.inputs_size() == 0 &&
        data_.empty()) {
      return Invalid("--target needs --input or --data");
    }
    return absl::OkStatus();
  }

  absl::Status Run(const Settings& settings) override {
    api::Loss loss = {};
    std::ignore = api::Loss_Parse(EnumName("LOSS_", loss_), &loss);
    request_.set_loss(loss);
    request_.set_version(version_);
    request_.set_baseline_version(baseline_);
    ASSIGN_OR_RETURN(const Connection server, Connection::Open(settings));
    if (!data_.empty()) {
      ASSIGN_OR_RETURN(const api::ModelInfo model,
                       server.GetModel(request_.model(), version_));
      request_.set_version(model.version());
      RETURN_IF_ERROR(ReadData(model));
    }
    // It may take long, and can be sent twice.
    ASSIGN_OR_RETURN(const auto analysis,
                     server.Change<api::AnalyzeModelResponse>(request_));
    settings.json || request_.return_values() ? PrintJson(analysis)
                                              : PrintAnalysis(analysis);
    return absl::OkStatus();
  }

 private:
  absl::Status ReadData(const api::ModelInfo& model) {
    arrays::Options options{.csv = csv_.options(AnalysisColumns(model))};
    for (const auto* ports : {&model.inputs(), &model.outputs()}) {
      for (const auto& port : *ports) options.names.push_back(port.name());
    }
    for (const char* kind : kRowArrays)
      options.names.push_back(RowArrayName(model, kind));
    ASSIGN_OR_RETURN(const arrays::File file, arrays::Load(data_, options));
    PrintNotices(file.notices);
    if (!model.states().empty() &&
        file.arrays.contains(RowArrayName(model, "state_sizes"))) {
      PrintNotice(
          "The recording starts or has a gap in mid-episode, and an analysis "
          "goes on from the initial state there. Select whole episodes.");
    }
    RETURN_IF_ERROR(Within(Quote(data_), file.arrays.contains("")
                                             ? AddTable(model, file)
                                             : AddArchive(model, file)));
    return Within(Quote(data_), AddRowArrays(model, file));
  }

  absl::Status AddRowArrays(const api::ModelInfo& model,
                            const arrays::File& file) {
    for (const char* kind : kRowArrays) {
      const std::string name = RowArrayName(model, kind);
      if (!file.arrays.contains(name)) continue;
      ASSIGN_OR_RETURN(const arrays::Array* array, file.Find(name));
      RETURN_IF_ERROR(
          AddArray(name, *array, array->shape, *request_.mutable_inputs()));
    }
    return absl::OkStatus();
  }

  // A model with state takes a list of observations as one sequence.
  absl::Status AddTable(const api::ModelInfo& model, const arrays::File& file) {
    if (model.inputs_size() > 1) {
      return Invalid(
          "the model has several inputs; name them in a CSV's header, or save "
          "an .npz of them");
    }
    ASSIGN_OR_RETURN(const arrays::Array* array, file.Find(""));
    const api::PortInfo& port = model.inputs(0);
    Shape shape = array->shape;
    if (!model.states().empty() && std::ssize(shape) == port.shape_size() + 1) {
      shape.insert(shape.begin() + 1, 1);
    }
    return AddArray(port.name(), *array, shape, *request_.mutable_inputs());
  }

  absl::Status AddArchive(const api::ModelInfo& model,
                          const arrays::File& file) {
    for (const api::PortInfo& port : model.inputs()) {
      ASSIGN_OR_RETURN(const arrays::Array* array, file.Find(port.name()));
      RETURN_IF_ERROR(AddArray(port.name(), *array, array->shape,
                               *request_.mutable_inputs()));
    }
    if (request_.targets_size() > 0) return absl::OkStatus();
    for (const api::PortInfo& port : model.outputs()) {
      if (!file.arrays.contains(port.name()) ||
          std::ranges::count(model.inputs(), port.name(),
                             &api::PortInfo::name) > 0) {
        continue;
      }
      ASSIGN_OR_RETURN(const arrays::Array* array, file.Find(port.name()));
      RETURN_IF_ERROR(AddArray(port.name(), *array, array->shape,
                               *request_.mutable_targets()));
    }
    return absl::OkStatus();
  }

  api::AnalyzeModelRequest request_;
  uint64_t version_ = 0;
  uint64_t baseline_ = 0;
  std::string data_;
  CsvArguments csv_;
  std::string loss_ = "mse";
};

}  // namespace

std::unique_ptr<Command> NewAnalyzeCommand() {
  return std::make_unique<AnalyzeCommand>();
}

}  // namespace reflexd::cli
