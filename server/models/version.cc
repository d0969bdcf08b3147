#include "server/models/version.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/formats/digest.h"
#include "core/plan/sequence.h"
#include "server/models/state_origin.h"

namespace reflexd {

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
  ASSIGN_OR_RETURN(Placement placement,
                   devices.Place(std::move(plan), options));
  VersionPtr version(new Version(std::move(placement)));
  RETURN_IF_ERROR(version->Warm());
  return version;
}

Version::Version(Placement placement)
    : placement_(std::move(placement)),
      plan_(executable().plan()),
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

bool Version::HasSamePorts(const Version& other) const {
  const auto same = [&](const Port& ours, const Port& theirs) {
    return ours.name == theirs.name &&
           graph().shape(ours.value) == other.graph().shape(theirs.value);
  };
  return this == &other ||
         (std::ranges::equal(graph().inputs(), other.graph().inputs(), same) &&
          std::ranges::equal(graph().outputs(), other.graph().outputs(), same));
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
