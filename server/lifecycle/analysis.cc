#include "server/lifecycle/analysis.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cpu/cpu_backend.h"
#include "core/train/dataset.h"
#include "core/train/probe.h"
#include "server/lifecycle/layer_reports.h"

namespace reflexd {
namespace {

constexpr int64_t kMaxAnalyzedValues = int64_t{1} << 24;

absl::Status TooManyToAnalyze(const char* ports) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("the %s have more than %d values; send fewer rows", ports,
                      kMaxAnalyzedValues));
}

// A request's tensors, each [steps, rows, ...].
struct AnalysisBatch {
  std::vector<Tensor> tensors;  // The inputs in order, and then the targets.
  Shape leading;                // As the request has them.
  Objective objective;
};

Shape WithLeading(const Shape& leading, absl::Span<const int64_t> row) {
  Shape shape = {leading.size() == 2 ? leading[0] : 1, leading.back()};
  shape.insert(shape.end(), row.begin(), row.end());
  return shape;
}

// A request need state no shape, and axes of length 1 may come or go.
bool Fits(absl::Span<const int64_t> stated, Shape wanted) {
  Shape long_axes(stated.begin(), stated.end());
  for (Shape* shape : {&long_axes, &wanted}) std::erase(*shape, 1);
  return stated.empty() || long_axes == wanted;
}

absl::StatusOr<AnalysisBatch> BatchOfInputs(
    const std::string& model, const Version& version,
    absl::Span<const InputTensor> inputs) {
  BoundInputs bound;
  RETURN_IF_ERROR(bound.Bind({.name = model}, version, inputs));
  const int64_t rows = ElementCount(bound.leading);
  if (rows * version.plan().input_size() > kMaxAnalyzedValues) {
    return TooManyToAnalyze("inputs");
  }
  for (const InputTensor& input : inputs) {
    if (const auto index = input.values.FindNonFinite()) {
      return NonFiniteInput(version, input, *index);
    }
  }
  RETURN_IF_ERROR(bound.CheckValues(version, 0, rows));
  AnalysisBatch batch{.leading = bound.leading};
  const Graph& graph = version.graph();
  for (const Port& port : graph.inputs()) {
    const InputValues values = bound.ports[batch.tensors.size()];
    batch.tensors.push_back(
        {WithLeading(bound.leading, graph.shape(port.value)),
         values.ToVector()});
  }
  return batch;
}

// The tensors beside the ports' that say how each row counts, as in training.
class RowAnnotations {
 public:
  // Takes them out of `inputs`.
  RowAnnotations(const Graph& graph, std::vector<InputTensor>& inputs) {
    for (const char* kind : {"mask", "resets", "weights"}) {
      const std::string name = RowArrayName(graph, kind);
      const auto found = std::ranges::find(inputs, absl::string_view(name),
                                           &InputTensor::name);
      if (found == inputs.end()) continue;
      given_[kind] = *found;
      inputs.erase(found);
    }
  }

  // These two have a value for each row of inputs with these leading axes, or
  // none if the request says nothing. A masked row has no weight.
  absl::StatusOr<std::vector<float>> Resets(const Shape& leading) const {
    return Read("resets", leading);
  }
  absl::StatusOr<std::vector<float>> Weights(const Shape& leading) const {
    ASSIGN_OR_RETURN(std::vector<float> weights, Read("weights", leading));
    ASSIGN_OR_RETURN(const std::vector<float> mask, Read("mask", leading));
    if (weights.empty()) weights = mask;
    for (size_t i = 0; i < mask.size(); ++i) weights[i] *= mask[i];
    if (weights.empty() || std::ranges::max(weights) > 0) return weights;
    return Invalid("'mask' and 'weights' leave no rows to analyze");
  }

 private:
  absl::StatusOr<std::vector<float>> Read(const std::string& kind,
                                          const Shape& leading) const {
    const auto found = given_.find(kind);
    if (found == given_.end()) return std::vector<float>();
    const absl::Span<const int64_t> shape = found->second.shape;
    const InputValues values = found->second.values;
    const bool weights = kind == "weights";
    // Weights may also be given for each sequence.
    const Shape wanted = weights && std::ssize(values) == leading.back()
                             ? Shape{leading.back()}
                             : leading;
    if (std::ssize(values) != ElementCount(wanted) || !Fits(shape, wanted)) {
      return Invalid("%s has %d values and shape %s where %s is needed",
                     Quote(found->second.name), values.size(), ShapeText(shape),
                     ShapeText(leading));
    }
    std::vector<float> rows(ElementCount(leading));
    for (size_t i = 0; i < rows.size(); ++i) {
      const float x = rows[i] = values[i % values.size()];
      if (weights ? x >= 0 && std::isfinite(x) : x == 0 || x == 1) continue;
      return Invalid("%s holds %g; it must hold %s", Quote(found->second.name),
                     x, weights ? "finite numbers from 0 up" : "0 or 1");
    }
    return rows;
  }

  std::map<std::string, InputTensor> given_;
};

// With its shape filled in. Dataset checks that against the port's.
absl::StatusOr<Tensor> ArrayOfTarget(const InputTensor& given,
                                     const Shape& leading, Shape row,
                                     Loss::Kind loss) {
  const int64_t count = std::ssize(given.values);
  const int64_t rows = ElementCount(leading);
  if (loss == Loss::Kind::kCrossEntropy && count != rows * ElementCount(row)) {
    row.back() = 1;  // Class numbers.
  }
  if (rows * ElementCount(row) != count) {
    return Invalid("it has %d values, where the inputs' %d rows need %s each",
                   count, rows, ShapeText(row));
  }
  Shape shape = WithLeading(leading, row);
  if (!Fits(given.shape, shape)) {
    return Invalid("it has shape %s where %s and then %s is needed",
                   ShapeText(given.shape), ShapeText(leading), ShapeText(row));
  }
  return Tensor{std::move(shape), given.values.ToVector()};
}

absl::Status AddTargets(const Version& version, api::Loss kind,
                        absl::Span<const InputTensor> given,
                        AnalysisBatch& batch) {
  if (!api::Loss_IsValid(kind)) {
    return Invalid("this server does not know loss %d; upgrade it", kind);
  }
  const Graph& graph = version.graph();
  // The API's enum has the core's order, after its unspecified value.
  Loss loss{.kind = static_cast<Loss::Kind>(std::max(kind - 1, 0))};
  std::map<std::string, const InputTensor*> by_port;
  for (const InputTensor& target : given) {
    const std::string name = target.name.empty() && graph.outputs().size() == 1
                                 ? graph.outputs()[0].name
                                 : std::string(target.name);
    if (std::ranges::count(graph.outputs(), name, &Port::name) == 0 ||
        !by_port.emplace(name, &target).second) {
      return Invalid(
          "target %s is no output's, or is given twice; there are %s",
          Quote(name), PortsText(graph, graph.outputs()));
    }
    loss.outputs.insert(name);
  }
  ASSIGN_OR_RETURN(auto targets, loss.TargetsOf(graph));
  const int64_t rows = ElementCount(batch.leading);
  if (rows * version.plan().output_size() > kMaxAnalyzedValues) {
    return TooManyToAnalyze("outputs");
  }
  Arrays arrays;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    arrays[graph.inputs()[i].name] = std::move(batch.tensors[i]);
  }
  for (const Loss::Target& target : targets) {
    if (arrays.contains(target.name)) {
      return Invalid("output %s cannot have a target, as an input has its name",
                     Quote(target.name));
    }
    ASSIGN_OR_RETURN(arrays[target.name],
                     Within("target " + Quote(target.name),
                            ArrayOfTarget(*by_port[target.name], batch.leading,
                                          target.shape, loss.kind)));
  }
  std::vector<std::string> unused;
  ASSIGN_OR_RETURN(
      const Dataset data,
      Dataset::From(std::move(arrays), version.plan(), loss, unused));
  std::vector<int64_t> all(data.sequences());
  std::iota(all.begin(), all.end(), 0);
  batch.tensors = data.Take(all, 0, data.steps()).tensors();
  batch.objective = loss.ObjectiveFor(std::move(targets));
  return absl::OkStatus();
}

// What does not depend on which layers are reported.
void AddTotals(const AnalyzedGraph& subject, bool has_loss,
               api::AnalyzeModelResponse& response) {
  const Graph& graph = *subject.graph;
  const Probe& probe = *subject.probe;
  double squares = 0;
  for (size_t n = 0; n < graph.nodes().size(); ++n) {
    const Node& node = graph.nodes()[n];
    // A constant may be infinite on purpose, as a mask is.
    if (response.first_non_finite_layer().empty() && !node.inputs.empty() &&
        FindNonFinite(
            subject.Unmasked(node.outputs[0], probe.values(node.outputs[0])))) {
      response.set_first_non_finite_layer(node.name);
    }
    for (size_t p = 0; p < node.parameters.size(); ++p) {
      for (const double slope : probe.gradient(n, p)) squares += slope * slope;
    }
  }
  if (!has_loss) return;
  response.set_loss(probe.objective());
  response.set_gradient_norm(std::sqrt(squares));
}

}  // namespace

absl::Status AnalyzeModel(Catalog& catalog,
                          const api::AnalyzeModelRequest& request,
                          const AnalysisData& data,
                          api::AnalyzeModelResponse& response) {
  ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  response.set_version(kept->loaded->number());
  response.set_revision(kept->revision->number);
  response.set_baseline_version(request.baseline_version());
  AnalyzedGraph subject{&kept->revision->graph};
  AnalyzedGraph baseline;
  const KeptVersion* old = nullptr;
  if (request.baseline_version() != 0) {
    ASSIGN_OR_RETURN(old, state->Find(request.baseline_version()));
    baseline.graph = &old->revision->graph;
  }
  if (data.inputs.empty()) {
    if (!data.targets.empty()) return Invalid("targets need inputs too");
    return ReportLayers(request, subject, baseline, response);
  }

  std::vector<InputTensor> inputs = data.inputs;
  const RowAnnotations annotations(*subject.graph, inputs);
  ASSIGN_OR_RETURN(AnalysisBatch batch,
                   BatchOfInputs(request.model(), *kept->loaded, inputs));
  ASSIGN_OR_RETURN(const auto resets, annotations.Resets(batch.leading));
  ASSIGN_OR_RETURN(const auto weights, annotations.Weights(batch.leading));
  subject.weights = weights;
  if (!data.targets.empty()) {
    RETURN_IF_ERROR(
        AddTargets(*kept->loaded, request.loss(), data.targets, batch));
  }
  ASSIGN_OR_RETURN(const auto cpu, NewCpuBackend());
  ProbeOptions options{.objective = batch.objective,
                       .weights = weights,
                       .resets = resets,
                       .keep_going = data.keep_going};
  ASSIGN_OR_RETURN(const auto probe,
                   Probe::Run(*cpu, *subject.graph, batch.tensors, options));
  subject.probe = probe.get();
  AddTotals(subject, !data.targets.empty(), response);

  std::unique_ptr<Probe> other;
  if (old != nullptr && old->loaded->HasSamePorts(*kept->loaded)) {
    ASSIGN_OR_RETURN(batch,
                     BatchOfInputs(request.model(), *old->loaded, inputs));
    options.objective = nullptr;
    options.max_bytes -= probe->bytes();
    ASSIGN_OR_RETURN(
        other, Within("the baseline", Probe::Run(*cpu, *baseline.graph,
                                                 batch.tensors, options)));
    baseline.probe = other.get();
  } else if (old != nullptr) {
    response.add_notices(
        "The baseline has other ports, so only parameters are compared.");
  }
  return ReportLayers(request, subject, baseline, response);
}

}  // namespace reflexd
