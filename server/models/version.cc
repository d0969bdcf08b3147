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

uint64_t ShortHash(absl::string_view text) {
  return std::stoull(Sha256Hex(text).substr(0, 16), nullptr, 16);
}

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
  return ShortHash(text);
}

// For a single output, it is the size. So the numbers in replies stay short.
uint64_t OutputSizesId(const Plan& plan) {
  constexpr uint64_t kPrime = 999'983;
  uint64_t id = 0;
  for (const auto& port : plan.outputs)
    id = (id * 1009 + port.size - 1) % kPrime + 1;
  return id;
}

bool HaveSameLayout(const Graph& a, const Graph& b) {
  const auto same_port = [&](const Port& x, const Port& y) {
    return x.name == y.name && a.shape(x.value) == b.shape(y.value);
  };
  const auto same_node = [&](const Node& x, const Node& y) {
    return x.layer->type() == y.layer->type() &&
           a.shape(x.outputs[0]) == b.shape(y.outputs[0]);
  };
  return std::ranges::equal(a.inputs(), b.inputs(), same_port) &&
         std::ranges::equal(a.outputs(), b.outputs(), same_port) &&
         std::ranges::equal(a.nodes(), b.nodes(), same_node);
}

}  // namespace

Revision::Revision(uint64_t number, Graph graph)
    : number(number),
      graph(std::move(graph)),
      normalizers(Normalizers::Of(this->graph)),
      statistics_id(StatisticsId(this->graph)) {}

Revision::Revision(uint64_t number, Graph graph,
                   std::unique_ptr<Explorer> weights)
    : number(number),
      graph(std::move(graph)),
      normalizers(weights->executable().plan().normalizers),
      statistics_id(number % UINT32_MAX + 1),
      weights(std::move(weights)) {}

absl::StatusOr<VersionPtr> Version::Load(Graph graph, Devices& devices,
                                         const PlacementOptions& options) {
  ASSIGN_OR_RETURN(auto plan, MakePlan(std::move(graph)));
  return Load(std::move(plan), devices, options);
}

absl::StatusOr<VersionPtr> Version::Load(std::shared_ptr<const Plan> plan,
                                         Devices& devices,
                                         const PlacementOptions& options) {
  std::string digest = WeightsDigest(*plan->graph);
  return LoadAs(std::move(digest), std::move(plan), devices, options);
}

absl::StatusOr<VersionPtr> Version::LoadForLearning(
    Graph policy, uint64_t revision, absl::string_view job_id, Devices& devices,
    const PlacementOptions& options) {
  ASSIGN_OR_RETURN(auto plan, MakePlan(policy));
  ASSIGN_OR_RETURN(VersionPtr version,
                   LoadAs(Sha256Hex(absl::StrCat("learning ", job_id)),
                          std::move(plan), devices, options));
  version->number_ = version->output_sizes_id_ * kFirstLearningVersion +
                     ShortHash(job_id) % kFirstLearningVersion;
  version->ready_to_explore_ = true;
  RETURN_IF_ERROR(version->SetWeights(std::move(policy), revision));
  return version;
}

absl::StatusOr<VersionPtr> Version::LoadAs(std::string digest,
                                           std::shared_ptr<const Plan> plan,
                                           Devices& devices,
                                           const PlacementOptions& options) {
  ASSIGN_OR_RETURN(Interface interface, Interface::Of(*plan->graph));
  ASSIGN_OR_RETURN(Placement placement,
                   devices.Place(std::move(plan), options));
  VersionPtr version(new Version(std::move(placement), std::move(interface),
                                 std::move(digest)));
  RETURN_IF_ERROR(version->Warm());
  return version;
}

Version::Version(Placement placement, Interface interface, std::string digest)
    : placement_(std::move(placement)),
      plan_(executable().plan()),
      interface_(std::move(interface)),
      ports_id_(PortsId(graph(), interface_)),
      output_sizes_id_(OutputSizesId(plan_)),
      digest_(std::move(digest)),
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

absl::Status Version::SetWeights(Graph policy, uint64_t revision) {
  if (!learning())
    return Invalid("version %d is stored, so its weights are fixed", number_);
  // Guards find a normalizer by its place among the layers.
  if (!HaveSameLayout(graph(), policy)) {
    return Invalid(
        "a learning version's new weights must keep its ports and its layers");
  }
  ASSIGN_OR_RETURN(auto weights,
                   Explorer::Compile(policy, placement_, /*lanes=*/1));
  // What it then holds is freed after the lock.
  auto swapped = std::make_shared<const Revision>(revision, std::move(policy),
                                                  std::move(weights));
  const MutexLock lock(mutex_);
  revision_.swap(swapped);
  replaced_weights_.swap(swapped);
  return absl::OkStatus();
}

const absl::StatusOr<bool>& Version::has_noise() const {
  std::call_once(noise_found_, [this] {
    const auto noisy = ExploringGraph(graph());
    has_noise_ =
        noisy.ok() ? absl::StatusOr<bool>(noisy->has_value()) : noisy.status();
  });
  return has_noise_;
}

absl::Status Version::PrepareToExplore() {
  const MutexLock lock(preparing_);
  if (ready_to_explore()) return absl::OkStatus();
  // A model whose noise cannot be sampled acts plainly, as `describe` says.
  if (const std::optional<Graph> noisy =
          ExploringGraph(graph()).value_or(std::nullopt)) {
    ASSIGN_OR_RETURN(
        explorer_,
        Within(absl::StrFormat("preparing version %d to explore", number_),
               Explorer::Compile(*noisy, placement_,
                                 placement_.backend->concurrency())));
  }
  ready_to_explore_.store(true, std::memory_order_release);
  return absl::OkStatus();
}

absl::StatusOr<LanePool::Lease> Version::AcquireEvaluationLane(bool explores) {
  if (explores) RETURN_IF_ERROR(PrepareToExplore());
  return explores && explorer_ != nullptr
             ? explorer_->evaluation_lanes().Acquire()
             : evaluation_lanes_.Acquire();
}

int64_t Version::bytes() const {
  const RevisionPtr in_force = revision();
  const Explorer* explorer = ExplorerFor(*in_force, ready_to_explore());
  return executable().bytes() +
         (explorer == nullptr ? 0 : explorer->executable().bytes());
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
