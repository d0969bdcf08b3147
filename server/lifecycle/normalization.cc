#include "server/lifecycle/normalization.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/observe/audit.h"

namespace reflexd {
namespace {

std::vector<size_t> StandardizeNodes(const Graph& graph) {
  std::vector<size_t> nodes;
  for (size_t i = 0; i < graph.nodes().size(); ++i) {
    if (graph.nodes()[i].layer->type() == Standardize::kType)
      nodes.push_back(i);
  }
  return nodes;
}

absl::StatusOr<size_t> FindLayer(const Graph& graph, const std::string& layer) {
  const std::vector<size_t> nodes = StandardizeNodes(graph);
  if (nodes.empty()) {
    return absl::FailedPreconditionError(
        "this version has no standardize layer, and so no statistics");
  }
  if (layer.empty() && nodes.size() == 1) return nodes[0];
  std::vector<std::string> names;
  for (const size_t node : nodes) {
    if (graph.nodes()[node].name == layer) return node;
    names.push_back(Quote(graph.nodes()[node].name));
  }
  return Invalid("'layer' must be one of %s, not %s",
                 absl::StrJoin(names, ", "), Quote(layer));
}

template <typename T>
void Copy(const std::vector<T>& from, google::protobuf::RepeatedField<T>* to) {
  to->Assign(from.begin(), from.end());
}

template <typename T>
std::vector<T> VectorOf(const google::protobuf::RepeatedField<T>& field) {
  return {field.begin(), field.end()};
}

// Makes `graph`'s statistics the version's next revision.
void Revise(Graph graph, KeptVersion& kept, Edit& edit) {
  stored::Revision record;
  for (const size_t node : StandardizeNodes(graph)) {
    const Statistics statistics = Statistics::Of(graph.nodes()[node]);
    stored::Revision::Layer& layer = *record.add_layers();
    layer.set_name(graph.nodes()[node].name);
    Copy(statistics.mean, layer.mutable_mean());
    Copy(statistics.precision, layer.mutable_precision());
    Copy(statistics.running.mean, layer.mutable_running_mean());
    Copy(statistics.running.stddev, layer.mutable_running_stddev());
    layer.set_rows(statistics.running.rows);
    layer.set_batches(statistics.running.batches);
  }
  const uint64_t number = kept.record.revision() + 1;
  kept.record.set_revision(number);
  kept.revision = std::make_shared<const Revision>(number, std::move(graph));
  edit.revision = {kept.loaded->number(), number, record.SerializeAsString()};
}

void Describe(const KeptVersion& kept, const Graph& graph, uint64_t revision,
              size_t node, api::Normalization& message) {
  const Statistics statistics = Statistics::Of(graph.nodes()[node]);
  message.set_revision(revision);
  for (size_t i = 0; i < statistics.mean.size(); ++i) {
    message.add_mean(statistics.mean[i]);
    message.add_stddev(statistics.precision[i] == 0
                           ? 0
                           : static_cast<float>(statistics.Stddev(i)));
  }
  message.set_version(kept.loaded->number());
  message.set_layer(graph.nodes()[node].name);
  message.set_count(statistics.running.rows);
  message.set_batches(statistics.running.batches);
  message.set_frozen(kept.record.frozen());
  const std::optional<Moments> gathered = kept.loaded->gatherer().Peek(node);
  if (!gathered || gathered->count == 0) return;
  api::Moments& moments = *message.mutable_gathered();
  moments.set_count(gathered->count);
  Copy(gathered->mean, moments.mutable_mean());
  for (size_t i = 0; i < gathered->mean.size(); ++i) {
    moments.add_variance(gathered->Variance(i));
  }
}

absl::StatusOr<Moments> MomentsOfSamples(const InputTensor& samples,
                                         int64_t features) {
  const int64_t count = std::ssize(samples.values);
  const int64_t width = samples.shape.empty() ? features : samples.shape.back();
  if (width != features || count == 0 || count % features != 0) {
    return Invalid(
        "it has %d features, but the samples have %d values and shape %s",
        features, count, ShapeText(samples.shape));
  }
  if (!samples.shape.empty() &&
      CheckedElementCount(samples.shape, count).value_or(0) != count) {
    return Invalid("the samples' shape %s does not fit their %d values",
                   ShapeText(samples.shape), count);
  }
  if (const auto bad = FindNonFinite(samples.values)) {
    return Invalid(
        "row %d, feature %d of the samples is %g; send finite numbers",
        *bad / features, *bad % features, samples.values[*bad]);
  }
  Moments moments(features);
  moments.Add(samples.values);
  return moments;
}

Moments MomentsOf(const api::Moments& message) {
  Moments moments;
  moments.count = message.count();
  moments.mean = VectorOf(message.mean());
  for (const double variance : message.variance()) {
    // A bad variance stays bad, even at a count of 1.
    moments.squares.push_back(variance < 0 ? variance
                                           : variance * (message.count() - 1));
  }
  return moments;
}

// One update, from finding its data to its edit.
class Update {
 public:
  Update(const api::UpdateNormalizationRequest& request,
         const InputTensor& samples)
      : request_(request), samples_(samples) {}

  absl::Status Apply(Edit& edit, api::Normalization& response) {
    ASSIGN_OR_RETURN(KeptVersion * kept, edit.Change(request_.version()));
    if (kept->record.frozen()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the statistics of version %d are frozen; undo the freeze first",
          kept->loaded->number()));
    }
    const Graph& graph = kept->revision->graph;
    ASSIGN_OR_RETURN(node_, FindLayer(graph, request_.layer()));
    ASSIGN_OR_RETURN(
        const Statistics next,
        Within("layer " + Quote(graph.nodes()[node_].name), Compute(*kept)));
    ASSIGN_OR_RETURN(Graph revised, next.ApplyTo(graph, node_));
    Revise(std::move(revised), *kept, edit);
    Describe(*kept, kept->revision->graph, kept->revision->number, node_,
             response);
    return absl::OkStatus();
  }

  // After a failure, so that no gathered row is lost.
  void PutBack() {
    if (taken_) taken_from_->gatherer().PutBack(node_, *taken_);
  }

 private:
  absl::StatusOr<Statistics> Compute(const KeptVersion& kept) {
    if (!api::Rule_IsValid(request_.rule())) {
      return Invalid("this server does not know rule %d", request_.rule());
    }
    const Statistics present =
        Statistics::Of(kept.revision->graph.nodes()[node_]);
    ASSIGN_OR_RETURN(const Moments batch, Data(kept, std::ssize(present.mean)));
    return UpdateStatistics(
        present, batch,
        request_.rule() == api::RULE_BATCH_AVERAGE ? UpdateRule::kBatchAverage
                                                   : UpdateRule::kPooled,
        request_.has_prior_count() ? std::optional(request_.prior_count())
                                   : std::nullopt);
  }

  absl::StatusOr<Moments> Data(const KeptVersion& kept, int64_t features) {
    if (request_.has_samples()) return MomentsOfSamples(samples_, features);
    if (request_.has_moments()) return MomentsOf(request_.moments());
    if (!request_.gathered())
      return Invalid("give 'samples', 'moments' or 'gathered'");
    taken_from_ = kept.loaded;
    taken_ = taken_from_->gatherer().Take(node_);
    if (taken_ && taken_->count > 0) return *taken_;
    return absl::FailedPreconditionError(
        taken_
            ? "nothing has been gathered; set gather_statistics, and run steps"
            : "it does not read an input directly, so nothing is gathered; "
              "send samples");
  }

  const api::UpdateNormalizationRequest& request_;
  const InputTensor& samples_;
  size_t node_ = 0;
  VersionPtr taken_from_;
  std::optional<Moments> taken_;
};

}  // namespace

absl::Status UpdateNormalization(Catalog& catalog,
                                 const api::UpdateNormalizationRequest& request,
                                 const InputTensor& samples,
                                 api::Normalization& response) {
  Update update(request, samples);
  absl::Status status =
      catalog.Change(request.model(), RequestKey::Of(request), response,
                     [&](Edit& edit) { return update.Apply(edit, response); });
  if (!status.ok()) update.PutBack();
  return status;
}

absl::Status GetNormalization(Catalog& catalog,
                              const api::GetNormalizationRequest& request,
                              api::Normalization& response) {
  ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  ASSIGN_OR_RETURN(const size_t node,
                   FindLayer(kept->revision->graph, request.layer()));
  if (!request.has_revision()) {
    Describe(*kept, kept->revision->graph, kept->revision->number, node,
             response);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Graph graph,
                   ReadRevision(catalog.store(), state->name, *kept->loaded,
                                request.revision()));
  Describe(*kept, graph, request.revision(), node, response);
  return absl::OkStatus();
}

absl::Status RollbackNormalization(
    Catalog& catalog, const api::RollbackNormalizationRequest& request,
    api::RollbackNormalizationResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        ASSIGN_OR_RETURN(KeptVersion * kept, edit.Change(request.version()));
        ASSIGN_OR_RETURN(Graph graph,
                         ReadRevision(catalog.store(), request.model(),
                                      *kept->loaded, request.revision()));
        if (StandardizeNodes(graph).empty())
          return FindLayer(graph, "").status();
        Revise(std::move(graph), *kept, edit);
        response.set_version(kept->loaded->number());
        response.set_revision(kept->revision->number);
        return absl::OkStatus();
      });
}

absl::Status FreezeNormalization(Catalog& catalog,
                                 const api::FreezeNormalizationRequest& request,
                                 api::FreezeNormalizationResponse& response) {
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        ASSIGN_OR_RETURN(KeptVersion * kept, edit.Change(request.version()));
        kept->record.set_frozen(!request.undo());
        response.set_version(kept->loaded->number());
        response.set_revision(kept->revision->number);
        return absl::OkStatus();
      });
}

absl::Status ApplyGathered(Catalog& catalog, const ModelState& state) {
  const api::ModelSettings& settings = state.record.settings();
  absl::Status status;
  if (!settings.gather_statistics() || settings.apply_every_rows() == 0)
    return status;
  for (const auto& [number, kept] : state.versions) {
    if (kept->record.frozen()) continue;
    Gatherer& gatherer = kept->loaded->gatherer();
    for (const size_t node : gatherer.nodes()) {
      if (gatherer.Peek(node)->count <
          static_cast<double>(settings.apply_every_rows()))
        continue;
      api::UpdateNormalizationRequest request;
      request.set_model(state.name);
      request.set_version(number);
      request.set_layer(kept->loaded->graph().nodes()[node].name);
      request.set_gathered(true);
      if (settings.has_gather_prior_count())
        request.set_prior_count(settings.gather_prior_count());
      const ActingAs author({.action = "apply-every-rows"});
      api::Normalization unused;
      status.Update(UpdateNormalization(catalog, request, {}, unused));
    }
  }
  return status;
}

absl::StatusOr<Graph> ReadRevision(Store& store, const std::string& model,
                                   const Version& version, uint64_t revision) {
  Graph graph = version.graph();
  if (revision == 0) return graph;
  ASSIGN_OR_RETURN(
      const std::string bytes,
      Within(absl::StrFormat("revision %d of model '%s' version %d", revision,
                             model, version.number()),
             store.ReadRevision(model, version.number(), revision)));
  stored::Revision record;
  RETURN_IF_ERROR(ParseRecord(bytes, record));
  for (const stored::Revision::Layer& layer : record.layers()) {
    ASSIGN_OR_RETURN(const size_t node, FindLayer(graph, layer.name()));
    const Statistics statistics{
        VectorOf(layer.mean()),
        VectorOf(layer.precision()),
        {VectorOf(layer.running_mean()), VectorOf(layer.running_stddev()),
         layer.rows(), layer.batches()}};
    ASSIGN_OR_RETURN(graph, statistics.ApplyTo(graph, node));
  }
  return graph;
}

}  // namespace reflexd
