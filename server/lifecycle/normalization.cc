#include "server/lifecycle/normalization.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/lifecycle/action_trial.h"
#include "server/lifecycle/normalization_report.h"
#include "server/lifecycle/revisions.h"

namespace reflexd {
namespace {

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
  if (const auto bad = samples.values.FindNonFinite()) {
    return Invalid(
        "row %d, feature %d of the samples is %g; send finite numbers",
        *bad / features, *bad % features, samples.values[*bad]);
  }
  Moments moments(features);
  std::vector<float> widened;
  moments.Add(samples.values.AsFloats(widened));
  return moments;
}

Moments MomentsOf(const api::Moments& message) {
  Moments moments;
  moments.count = message.count();
  moments.mean.assign(message.mean().begin(), message.mean().end());
  for (const double variance : message.variance()) {
    // A bad variance stays bad, even at a count of 1.
    moments.squares.push_back(variance < 0 ? variance
                                           : variance * (message.count() - 1));
  }
  return moments;
}

// Statistics that a person asks for, and what their trial showed.
struct Proposal {
  RevisionPtr base;  // What they were made from, and tried against.
  Graph graph;
  api::ActionShift shift;
};

// Makes a version's graph with the statistics that are asked for.
using GraphMaker = std::function<absl::StatusOr<Graph>(const KeptVersion&)>;
// Fills in the response. For a dry run, the version is still as it was.
using ProposalReporter =
    std::function<void(const KeptVersion&, const Proposal&)>;

absl::StatusOr<Proposal> ProposeFor(const KeptVersion& kept,
                                    const GraphMaker& make) {
  ASSIGN_OR_RETURN(Graph graph, make(kept));
  api::ActionShift shift =
      TryOnRecentSteps(*kept.loaded, kept.revision->graph, graph);
  return Proposal{kept.revision, std::move(graph), std::move(shift)};
}

// The way of an update and of a rollback: a trial, and then unless it is a dry
// run a revision. The trial may be slow, so it comes before the change takes
// its turn, and is repeated only if the statistics have changed by then.
template <typename Request>
absl::Status TryAndRevise(Catalog& catalog, const Request& request,
                          google::protobuf::Message& response,
                          const GraphMaker& make,
                          const ProposalReporter& report) {
  if (request.dry_run()) RETURN_IF_ERROR(catalog.Refresh(request.model()));
  absl::StatusOr<Proposal> proposal = [&]() -> absl::StatusOr<Proposal> {
    ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
    ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
    ASSIGN_OR_RETURN(Proposal early, ProposeFor(*kept, make));
    if (request.dry_run()) report(*kept, early);
    return early;
  }();
  if (request.dry_run()) return proposal.status();
  return catalog.Change(
      request.model(), RequestKey::Of(request), response, [&](Edit& edit) {
        ASSIGN_OR_RETURN(KeptVersion * kept, edit.Change(request.version()));
        // A freeze may have come since, which only `make` knows to refuse.
        if (!proposal.ok() || proposal->base != kept->revision ||
            kept->record.frozen()) {
          proposal = ProposeFor(*kept, make);
        }
        RETURN_IF_ERROR(proposal.status());
        Revise(proposal->graph, proposal->shift, *kept, edit);
        // Or else the next automatic update would undo the rollback.
        kept->record.set_rolled_back(
            std::is_same_v<Request, api::RollbackNormalizationRequest>);
        report(*kept, *proposal);
        return absl::OkStatus();
      });
}

// One update, from finding its data to its reply.
class Update {
 public:
  Update(const api::UpdateNormalizationRequest& request,
         const InputTensor& samples)
      : request_(request), samples_(samples) {}

  absl::StatusOr<Graph> Make(const KeptVersion& kept) {
    if (kept.record.frozen()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the statistics of version %d are frozen; undo the freeze first",
          kept.loaded->number()));
    }
    PutBack();
    ASSIGN_OR_RETURN(layer_, FindStandardizer(*kept.loaded, request_.layer()));
    const Graph& graph = kept.revision->graph;
    ASSIGN_OR_RETURN(const Statistics next,
                     Within("layer " + Quote(graph.nodes()[layer_.node].name),
                            Compute(kept)));
    return next.ApplyTo(graph, layer_.node);
  }

  void Report(const KeptVersion& kept, const Proposal& proposal,
              api::Normalization& response) {
    reported_ = true;
    response.set_revision(kept.revision->number);
    response.set_dry_run(request_.dry_run());
    *response.mutable_action_shift() = proposal.shift;
    DescribeStatistics(kept, proposal.graph, layer_, response);
    if (std::ranges::count(outlying_, true) == 0) return;
    response.add_notices(absl::StrFormat(
        "Outliers have been gathered for %s, and this update does not leave "
        "them out.",
        FeaturesText(outlying_, kept.loaded->FeatureNames(layer_.node))));
  }

  // False for a request that was answered from its receipt.
  bool reported() const { return reported_; }

  // Returns the gathered rows that it took, so that none is lost.
  void PutBack() {
    if (taken_) taken_from_->gatherer().PutBack(layer_.node, *taken_);
    taken_.reset();
  }

 private:
  absl::StatusOr<Statistics> Compute(const KeptVersion& kept) {
    if (!api::Rule_IsValid(request_.rule())) {
      return Invalid("this server does not know rule %d", request_.rule());
    }
    const UpdateRule rule = request_.rule() == api::RULE_BATCH_AVERAGE
                                ? UpdateRule::kBatchAverage
                                : UpdateRule::kPooled;
    Statistics present = StatisticsOf(kept, kept.revision->graph, layer_.node);
    ASSIGN_OR_RETURN(const Moments batch, Data(kept, std::ssize(present.mean)));
    if (!request_.has_prior_count())
      return UpdateStatistics(present, batch, rule, std::nullopt);
    present.Reweigh(rule, request_.prior_count());
    return UpdateStatistics(present, batch, rule, request_.prior_count());
  }

  absl::StatusOr<Moments> Data(const KeptVersion& kept, int64_t features) {
    if (request_.has_samples()) return MomentsOfSamples(samples_, features);
    if (request_.has_moments()) return MomentsOf(request_.moments());
    if (!request_.gathered())
      return Invalid("give 'samples', 'moments' or 'gathered'");
    if (!layer_.port) {
      return absl::FailedPreconditionError(
          "it does not read an input directly, so nothing is gathered; send "
          "samples");
    }
    Gatherer& gatherer = kept.loaded->gatherer();
    const auto gathered = gatherer.Peek(layer_.node);
    if (!gathered || gathered->exact.count == 0) {
      return absl::FailedPreconditionError(
          "nothing has been gathered; set gather_statistics, and run steps");
    }
    outlying_.assign(gathered->outliers.begin(), gathered->outliers.end());
    if (request_.dry_run()) return gathered->exact;
    taken_from_ = kept.loaded;
    taken_ = gatherer.Take(layer_.node).value_or(Gatherer::Taken()).exact;
    if (taken_->count > 0) return *taken_;
    taken_.reset();
    return absl::FailedPreconditionError(
        "another update has just applied what was gathered; run more steps");
  }

  const api::UpdateNormalizationRequest& request_;
  const InputTensor& samples_;
  Standardizer layer_;
  VersionPtr taken_from_;
  std::optional<Moments> taken_;
  std::vector<bool> outlying_;  // For each feature of gathered rows.
  bool reported_ = false;
};

}  // namespace

absl::Status UpdateNormalization(Catalog& catalog,
                                 const api::UpdateNormalizationRequest& request,
                                 const InputTensor& samples,
                                 api::Normalization& response) {
  Update update(request, samples);
  absl::Status status = TryAndRevise(
      catalog, request, response,
      [&](const KeptVersion& kept) { return update.Make(kept); },
      [&](const KeptVersion& kept, const Proposal& proposal) {
        update.Report(kept, proposal, response);
      });
  if (!status.ok() || !update.reported()) update.PutBack();
  return status;
}

absl::Status GetNormalization(Catalog& catalog, Store& store,
                              const api::GetNormalizationRequest& request,
                              api::Normalization& response) {
  ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  ASSIGN_OR_RETURN(const Standardizer layer,
                   FindStandardizer(*kept->loaded, request.layer()));
  const stored::Version& record = kept->record;
  response.set_revision(request.has_revision() ? request.revision()
                                               : record.revision());
  Graph graph = kept->revision->graph;
  if (response.revision() != record.revision()) {
    ASSIGN_OR_RETURN(graph, ReadRevision(store, state->name, *kept->loaded,
                                         request.revision()));
  } else if (record.has_action_shift()) {
    *response.mutable_action_shift() = record.action_shift();
    if (record.has_automatic_shift())
      *response.mutable_automatic_shift() = record.automatic_shift();
  }
  DescribeStatistics(*kept, graph, layer, response);
  DescribeObservations(*kept, graph, layer, response);
  return absl::OkStatus();
}

absl::Status RollbackNormalization(
    Catalog& catalog, Store& store,
    const api::RollbackNormalizationRequest& request,
    api::RollbackNormalizationResponse& response) {
  return TryAndRevise(
      catalog, request, response,
      [&](const KeptVersion& kept) -> absl::StatusOr<Graph> {
        // A layer that is no standardizer may have a revision to be undone.
        if (kept.record.revision() == 0)
          RETURN_IF_ERROR(CheckHasStatistics(*kept.loaded));
        return ReadRevision(store, request.model(), *kept.loaded,
                            request.revision());
      },
      [&](const KeptVersion& kept, const Proposal& proposal) {
        response.set_version(kept.loaded->number());
        response.set_revision(kept.revision->number);
        *response.mutable_action_shift() = proposal.shift;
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

}  // namespace reflexd
