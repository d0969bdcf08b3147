#include "server/models/version.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/sha256.h"
#include "core/base/status.h"
#include "core/formats/digest.h"
#include "core/plan/sequence.h"
#include "server/models/state_origin.h"

namespace reflexd {
namespace {

uint64_t PortsId(const Graph& graph, const Interface& interface) {
  std::string text;  // No name has a control character.
  for (const auto& [ports, names] :
       {std::pair{&graph.inputs(), &interface.inputs},
        {&graph.outputs(), &interface.outputs}}) {
    for (size_t i = 0; i < ports->size(); ++i) {
      const Port& port = (*ports)[i];
      absl::StrAppend(&text, port.name, "\t",
                      absl::StrJoin(graph.shape(port.value), " "), "\t",
                      absl::StrJoin((*names)[i], "\t"), "\n");
    }
    text += '\n';
  }
  return std::stoull(Sha256Hex(text).substr(0, 16), nullptr, 16);
}

}  // namespace

Revision::Revision(uint64_t number, Graph graph)
    : number(number),
      graph(std::move(graph)),
      normalizers(Normalizers::Of(this->graph)),
      statistics_id(StatisticsId(this->graph)) {}

absl::StatusOr<VersionPtr> Version::Load(Graph graph, Devices& devices,
                                         const PlacementOptions& options) {
  ASSIGN_OR_RETURN(auto plan, MakePlan(std::move(graph)));
  return Load(std::move(plan), devices, options);
}

absl::StatusOr<VersionPtr> Version::Load(std::shared_ptr<const Plan> plan,
                                         Devices& devices,
                                         const PlacementOptions& options) {
  ASSIGN_OR_RETURN(Interface interface, Interface::Of(*plan->graph));
  ASSIGN_OR_RETURN(Placement placement,
                   devices.Place(std::move(plan), options));
  VersionPtr version(new Version(std::move(placement), std::move(interface)));
  RETURN_IF_ERROR(version->Warm());
  return version;
}

Version::Version(Placement placement, Interface interface)
    : placement_(std::move(placement)),
      plan_(executable().plan()),
      interface_(std::move(interface)),
      ports_id_(PortsId(graph(), interface_)),
      digest_(WeightsDigest(graph())),
      uploaded_statistics_id_(StatisticsId(graph())),
      step_lanes_(executable()),
      evaluation_lanes_(executable()),
      standardizers_(FindStandardizers(graph())),
      gatherer_(graph(), standardizers_),
      sample_(plan_, /*wanted=*/!standardizers_.empty()),
      revision_(std::make_shared<const Revision>(0, graph())) {}

RevisionPtr Version::revision() const {
  const MutexLock lock(mutex_);
  return revision_;
}

void Version::set_revision(RevisionPtr revision) {
  if (revision == this->revision()) return;
  gatherer_.JudgeBy(revision->graph);
  revised_values_ = revision->statistics_id == uploaded_statistics_id_
                        ? 0
                        : std::ssize(revision->normalizers.values);
  const MutexLock lock(mutex_);
  revision_.swap(revision);
}

void Version::set_gathering(bool on) {
  gatherer_.set_on(on);
  sample_.set_eager(on);
}

const absl::StatusOr<std::vector<InputFeature>>& Version::input_features()
    const {
  std::call_once(input_features_found_, [this] {
    input_features_ = FindInputFeatures(plan_, standardizers_);
  });
  return input_features_;
}

const ElementNames& Version::FeatureNames(size_t node) const {
  static const ElementNames* const none = new ElementNames();
  const std::optional<size_t> port =
      std::ranges::find(standardizers_, node, &Standardizer::node)->port;
  const ElementNames& names =
      port ? interface_.inputs[*port] : interface_.features;
  const size_t features =
      graph().nodes()[node].parameter(Standardize::kMean).size();
  return names.size() == features ? names : *none;
}

absl::Status Version::Warm() {
  std::vector<Tensor> zeros;
  for (const Port& port : graph().inputs()) {
    Shape shape = graph().shape(port.value);
    shape.insert(shape.begin(), {1, 1});
    zeros.push_back(Tensor::Filled(std::move(shape), 0));
  }
  // A model need not be finite at zero.
  const absl::Status status = RunSequences(executable(), zeros).status();
  if (!absl::IsOutOfRange(status)) RETURN_IF_ERROR(status);
  // Last, so that a GPU's lane from the run above becomes one of these.
  RETURN_IF_ERROR(step_lanes_.Reserve(placement_.backend->concurrency()));
  return evaluation_lanes_.Reserve(1);
}

}  // namespace reflexd
