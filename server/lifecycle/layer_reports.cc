#include "server/lifecycle/layer_reports.h"

#include <algorithm>
#include <cmath>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/layers/standardize.h"
#include "core/train/probe.h"

namespace reflexd {
namespace {

// With them, a reply still fits a client's default limit of 4 MiB.
constexpr int64_t kMaxReturnedValues = int64_t{1} << 19;
constexpr int kMaxLayerPatterns = 1024;
// Over all layers, each of which may have a thousand.
constexpr int64_t kMaxReportedInputs = int64_t{1} << 18;

using Floats = absl::Span<const float>;

bool MatchesLayer(const std::string& pattern, const std::string& name) {
  return pattern.ends_with('*')
             ? name.starts_with(
                   std::string_view(pattern).substr(0, pattern.size() - 1))
             : name == pattern;
}

// A node's parameters, and the initial values of the states that are its own.
std::vector<Parameter> SavedTensors(const Graph& graph, const Node& node) {
  std::vector<Parameter> tensors = node.parameters;
  const std::string prefix = node.name + ".";
  for (const State& state : graph.states()) {
    const std::string& name = graph.values()[state.current].name;
    if (!name.starts_with(prefix) ||
        std::ranges::count(node.inputs, state.current) == 0) {
      continue;
    }
    tensors.push_back(
        {"initial_" + name.substr(prefix.size()), false, state.initial});
  }
  return tensors;
}

bool SameValues(const Graph& a, const std::vector<ValueId>& in_a,
                const Graph& b, const std::vector<ValueId>& in_b) {
  return std::ranges::equal(in_a, in_b, [&](ValueId x, ValueId y) {
    return a.values()[x].name == b.values()[y].name && a.shape(x) == b.shape(y);
  });
}

api::LayerChange ChangeOf(const Graph& graph, const Node& node,
                          const Graph& baseline, const Node& old) {
  // The options of a Standardize layer are statistics that it does not read.
  if (node.layer->type() != old.layer->type() ||
      (node.layer->type() != Standardize::kType &&
       node.layer->options() != old.layer->options()) ||
      !SameValues(graph, node.inputs, baseline, old.inputs) ||
      !SameValues(graph, node.outputs, baseline, old.outputs)) {
    return api::LAYER_CHANGE_STRUCTURE;
  }
  return std::ranges::equal(SavedTensors(graph, node),
                            SavedTensors(baseline, old),
                            [](const Parameter& a, const Parameter& b) {
                              return *a.tensor == *b.tensor;
                            })
             ? api::LAYER_CHANGE_SAME
             : api::LAYER_CHANGE_PARAMETERS;
}

class LayerReporter {
 public:
  LayerReporter(bool return_values, const AnalyzedGraph& baseline)
      : return_values_(return_values), baseline_(baseline) {}

  // `old` is the baseline's node of that name, or null.
  absl::Status Report(const AnalyzedGraph& subject, const Node& node,
                      const Node* old, api::LayerAnalysis& layer) {
    layer.set_name(node.name);
    layer.set_type(std::string(node.layer->type()));
    for (const ValueId input : node.inputs) {
      const Value& value = subject.graph->values()[input];
      Name(value.name, value.shape, *layer.add_inputs());
    }
    ReportOutputs(subject, node, old, layer);
    ReportParameters(subject, node, old, layer);
    if ((inputs_ += std::ssize(node.inputs)) > kMaxReportedInputs) {
      return absl::ResourceExhaustedError(
          "the reply would be too large; name fewer layers");
    }
    if (returned_ <= kMaxReturnedValues) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrFormat(
        "with layer %s, the reply would hold more than %d values; name fewer "
        "layers, send fewer rows, or ask only for the summaries",
        Quote(node.name), kMaxReturnedValues));
  }

 private:
  static void Name(const std::string& name, const Shape& shape,
                   api::TensorAnalysis& tensor) {
    tensor.set_name(name);
    tensor.mutable_shape()->Add(shape.begin(), shape.end());
  }

  // Of `values` minus `others`, which may be empty.
  void Summarize(Floats values, Floats others, api::ValueSummary& summary) {
    const auto at = [&](size_t i) {
      if (others.empty()) return double{values[i]};
      // Equal infinities, as in two bounds, do not differ.
      return values[i] == others[i] ? 0 : double{values[i]} - others[i];
    };
    uint64_t nans = 0, infinite = 0, zeros = 0;
    double sum = 0, squares = 0, least = INFINITY, most = -INFINITY;
    for (size_t i = 0; i < values.size(); ++i) {
      const double x = at(i);
      if (!std::isfinite(x)) {
        ++(std::isnan(x) ? nans : infinite);
        continue;
      }
      zeros += x == 0;
      sum += x;
      squares += x * x;
      least = std::min(least, x);
      most = std::max(most, x);
    }
    summary.set_count(values.size());
    summary.set_nan_count(nans);
    summary.set_infinite_count(infinite);
    summary.set_zero_count(zeros);
    if (return_values_ &&
        (returned_ += std::ssize(values)) <= kMaxReturnedValues) {
      for (size_t i = 0; i < values.size(); ++i) {
        summary.add_values(static_cast<float>(at(i)));
      }
    }
    const auto finite = static_cast<double>(values.size() - nans - infinite);
    if (finite == 0) return;
    const double mean = sum / finite;
    double spread = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      if (const double x = at(i) - mean; std::isfinite(x)) spread += x * x;
    }
    summary.set_min(least);
    summary.set_max(most);
    summary.set_mean(mean);
    summary.set_stddev(std::sqrt(spread / finite));
    summary.set_norm(std::sqrt(squares));
  }

  void Fill(Floats values, Floats gradient, Floats old,
            api::TensorAnalysis& tensor) {
    Summarize(values, {}, *tensor.mutable_summary());
    if (!gradient.empty()) Summarize(gradient, {}, *tensor.mutable_gradient());
    if (old.size() == values.size()) {
      Summarize(values, old, *tensor.mutable_difference());
    }
  }

  void ReportOutputs(const AnalyzedGraph& subject, const Node& node,
                     const Node* old, api::LayerAnalysis& layer) {
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId id = node.outputs[i];
      const Value& value = subject.graph->values()[id];
      api::TensorAnalysis& tensor = *layer.add_outputs();
      Name(value.name, value.shape, tensor);
      if (subject.probe == nullptr) continue;
      const bool compared =
          baseline_.probe != nullptr && old != nullptr &&
          i < old->outputs.size() &&
          baseline_.graph->shape(old->outputs[i]) == value.shape;
      Fill(subject.Unmasked(id, subject.probe->values(id)),
           subject.Unmasked(id, subject.probe->gradient(id)),
           subject.Unmasked(id, compared
                                    ? baseline_.probe->values(old->outputs[i])
                                    : Floats()),
           tensor);
    }
  }

  void ReportParameters(const AnalyzedGraph& subject, const Node& node,
                        const Node* old, api::LayerAnalysis& layer) {
    std::vector<Parameter> olds;
    if (old != nullptr) olds = SavedTensors(*baseline_.graph, *old);
    const size_t index = &node - subject.graph->nodes().data();
    for (const auto& [name, trained, values] :
         SavedTensors(*subject.graph, node)) {
      const auto twin = std::ranges::find(olds, name, &Parameter::name);
      const bool compared =
          twin != olds.end() && twin->tensor->shape == values->shape;
      const Floats gradient =
          trained && subject.probe != nullptr
              ? subject.probe->gradient(index, layer.parameters_size())
              : Floats();
      api::TensorAnalysis& tensor = *layer.add_parameters();
      Name(name, values->shape, tensor);
      Fill(values->values, gradient,
           compared ? Floats(twin->tensor->values) : Floats(), tensor);
    }
  }

  const bool return_values_;
  const AnalyzedGraph& baseline_;
  int64_t returned_ = 0;
  int64_t inputs_ = 0;
};

}  // namespace

std::vector<float> AnalyzedGraph::Unmasked(
    ValueId value, absl::Span<const float> values) const {
  const size_t size = graph->size(value);
  // A constant has one row for all.
  if (weights.empty() || values.size() != weights.size() * size)
    return {values.begin(), values.end()};
  std::vector<float> kept;
  for (size_t row = 0; row < weights.size(); ++row) {
    const float* from = &values[row * size];
    if (weights[row] > 0) kept.insert(kept.end(), from, from + size);
  }
  return kept;
}

absl::Status ReportLayers(const api::AnalyzeModelRequest& request,
                          const AnalyzedGraph& subject,
                          const AnalyzedGraph& baseline,
                          api::AnalyzeModelResponse& response) {
  if (request.layers_size() > kMaxLayerPatterns) {
    return Invalid("name at most %d layers; 'encoder*' names all that start so",
                   kMaxLayerPatterns);
  }
  std::vector<bool> used(request.layers_size());
  const auto is_wanted = [&](const Node& node) {
    bool wanted = used.empty();
    for (int i = 0; i < request.layers_size(); ++i) {
      if (MatchesLayer(request.layers(i), node.name)) wanted = used[i] = true;
    }
    return wanted;
  };
  const std::vector<Node> none;
  const auto& old_nodes = baseline.graph ? baseline.graph->nodes() : none;
  std::map<std::string, const Node*> unmatched;
  for (const Node& node : old_nodes) unmatched[node.name] = &node;

  LayerReporter reporter(request.return_values(), baseline);
  for (const Node& node : subject.graph->nodes()) {
    const auto twin = unmatched.extract(node.name);
    const Node* old = twin ? twin.mapped() : nullptr;
    if (!is_wanted(node)) continue;
    api::LayerAnalysis& layer = *response.add_layers();
    RETURN_IF_ERROR(reporter.Report(subject, node, old, layer));
    if (baseline.graph == nullptr) continue;
    layer.set_change(
        old == nullptr ? api::LAYER_CHANGE_ADDED
                       : ChangeOf(*subject.graph, node, *baseline.graph, *old));
  }
  for (const Node& node : old_nodes) {
    if (!unmatched.contains(node.name) || !is_wanted(node)) continue;
    api::LayerAnalysis& layer = *response.add_layers();
    RETURN_IF_ERROR(reporter.Report(baseline, node, nullptr, layer));
    layer.set_change(api::LAYER_CHANGE_REMOVED);
  }
  for (int i = 0; i < request.layers_size(); ++i) {
    if (used[i]) continue;
    return Invalid("there is no layer %s; `reflexctl describe` lists them",
                   Quote(request.layers(i)));
  }
  return absl::OkStatus();
}

}  // namespace reflexd
