#include "server/training/compute_gradients.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "core/base/status.h"
#include "server/training/datasets.h"
#include "server/training/training_settings.h"

namespace reflexd {

absl::Status ComputeGradients(const Catalog& catalog, Devices& devices,
                              MemoryBudget& memory,
                              const api::ComputeGradientsRequest& request,
                              absl::Span<const InputTensor> tensors,
                              api::ComputeGradientsResponse& response) {
  ASSIGN_OR_RETURN(const auto state, catalog.Find(request.model()));
  ASSIGN_OR_RETURN(const KeptVersion* kept, state->Find(request.version()));
  const Graph& graph = kept->revision->graph;
  const Plan& plan = kept->loaded->plan();
  ASSIGN_OR_RETURN(TrainerSettings settings,
                   TrainerSettingsOf(request.settings()));

  MemoryBudget::Share share(memory);
  ASSIGN_OR_RETURN(Arrays arrays,
                   ArraysOfBatch(tensors, graph, settings.loss, share));
  std::vector<std::string> notices;
  ASSIGN_OR_RETURN(const Dataset data, Dataset::From(std::move(arrays), plan,
                                                     settings.loss, notices));
  response.mutable_notices()->Assign(notices.begin(), notices.end());
  settings.batch_size = data.sequences();
  settings.window = data.steps();
  ASSIGN_OR_RETURN(Backend * backend,
                   TrainingBackend(devices, request.settings(), plan,
                                   data.sequences() * data.steps()));
  ASSIGN_OR_RETURN(const auto trainer,
                   TrainerWithin(share, *backend, graph, settings));

  std::vector<int64_t> all(data.sequences());
  std::iota(all.begin(), all.end(), 0);
  RETURN_IF_ERROR(trainer->Accumulate(data.Take(all, 0, data.steps()), false));
  response.set_loss(trainer->summed_loss());
  ASSIGN_OR_RETURN(const auto gradients, trainer->Gradients());
  double total = 0;
  for (const auto& [name, gradient] : gradients) {
    double squares = 0;
    for (const double value : gradient.values) squares += value * value;
    (*response.mutable_gradient_norms())[name] = std::sqrt(squares);
    total += squares;
  }
  response.set_gradient_norm(std::sqrt(total));
  return absl::OkStatus();
}

}  // namespace reflexd
