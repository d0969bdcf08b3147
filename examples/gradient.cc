// The layer core as a library: builds a small recurrent network, runs it, takes
// its gradient, and checks that a step against the gradient lowers the loss.

#include <cstdio>

#include "core/base/status.h"
#include "core/cpu/cpu_backend.h"
#include "core/graph/builder.h"
#include "core/layers/registry.h"
#include "core/train/backprop.h"

namespace reflexd {
namespace {

absl::StatusOr<Graph> BuildNetwork() {
  GraphBuilder builder;
  ASSIGN_OR_RETURN(ValueId value, builder.AddInput("observation", {2}));
  const std::pair<const char*, Options> layers[] = {
      {"gru", {{"hidden", 8.0}}},
      {"layer_norm", {}},
      {"combination", {{"out", 1.0}}}};
  for (const auto& [type, options] : layers) {
    ASSIGN_OR_RETURN(const LayerPtr layer, MakeLayer(type, options));
    ASSIGN_OR_RETURN(value,
                     builder.AddNode({.name = type,
                                      .layer = layer,
                                      .inputs = {value},
                                      .initializer = Initializer{.seed = 1}}));
  }
  RETURN_IF_ERROR(builder.AddOutput("action", value));
  return std::move(builder).Build();
}

// The loss is half the sum of the squared actions, so they are its gradient.
absl::StatusOr<double> LossAndGradient(Backprop& network) {
  // Three steps of one robot.
  const Tensor observations[] = {{{3, 1, 2}, {0.1F, 1, 0.2F, 0.5F, 0.3F, 0}}};
  ASSIGN_OR_RETURN(const auto actions, network.Forward({observations}));
  RETURN_IF_ERROR(network.Backward(actions));
  double loss = 0;
  for (const float action : actions[0].values) loss += action * action / 2;
  std::printf("loss %.6f\n", loss);
  return loss;
}

absl::Status Main() {
  ASSIGN_OR_RETURN(const Graph graph, BuildNetwork());
  ASSIGN_OR_RETURN(const auto cpu, NewCpuBackend());
  ASSIGN_OR_RETURN(const auto network,
                   Backprop::Create(*cpu, graph, {.capacity = 3}));
  ASSIGN_OR_RETURN(const double before, LossAndGradient(*network));

  ASSIGN_OR_RETURN(const auto gradients, network->Gradients());
  const Tensor& gradient = gradients.at("combination.weights");
  Tensor weights = *graph.nodes().back().parameters[0].tensor;
  for (size_t i = 0; i < weights.values.size(); ++i) {
    std::printf("d loss / d combination.weights[%zu] = % .6f\n", i,
                gradient.values[i]);
    weights.values[i] -= 0.02F * gradient.values[i];
  }
  RETURN_IF_ERROR(network->SetWeights("combination.weights", weights));
  ASSIGN_OR_RETURN(const double after, LossAndGradient(*network));
  return after < before ? absl::OkStatus()
                        : absl::InternalError("the loss did not fall");
}

}  // namespace
}  // namespace reflexd

int main() {
  const absl::Status status = reflexd::Main();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
