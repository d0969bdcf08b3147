#include "core/learn/network.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status.h"

namespace reflexd::learn {

absl::Status Diverged(absl::string_view how) {
  return absl::OutOfRangeError(absl::StrFormat(
      "learning diverged: %s; lower --learning-rate, or check the scale of the "
      "observations and rewards",
      how));
}

absl::StatusOr<Network> Network::Create(Backend& backend, Graph graph,
                                        BackpropOptions options,
                                        const OptimizerSettings& adam) {
  options.max_bytes = std::max<int64_t>(
      options.max_bytes - Optimizer::BytesFor(graph.ParameterCount()), 0);
  Network network;
  ASSIGN_OR_RETURN(network.pass_,
                   Backprop::Create(backend, std::move(graph), options));
  if (network.pass_->flat().size == 0) {
    return Invalid(
        "nothing is left to learn: the model has no weights that are not "
        "frozen");
  }
  ASSIGN_OR_RETURN(network.optimizer_,
                   Optimizer::Create(network.pass_->flat(), adam));
  return network;
}

absl::StatusOr<double> Network::Step(double learning_rate, double clip_norm) {
  ASSIGN_OR_RETURN(const double norm, optimizer_->GradientNorm());
  if (!std::isfinite(norm)) return Diverged("a gradient is not finite");
  const double scale =
      clip_norm == 0 ? 1 : std::min(1.0, clip_norm / (norm + 1e-6));
  RETURN_IF_ERROR(optimizer_->Update(++updates_, learning_rate, scale));
  RETURN_IF_ERROR(pass_->ZeroGradients());
  return norm;
}

absl::StatusOr<Graph> Network::CurrentGraph() const {
  absl::StatusOr<Graph> graph = pass_->CurrentGraph();
  if (absl::IsInvalidArgument(graph.status()))
    return Diverged(graph.status().message());
  return graph;
}

absl::Status Network::Save(NumberWriter& writer, bool with_weights) const {
  const size_t first = writer.numbers.size();
  writer.Whole(updates_);
  RETURN_IF_ERROR(
      optimizer_->ReadState(writer.Floats(optimizer_->state_size())));
  if (const Backprop::Flat flat = pass_->flat(); with_weights)
    RETURN_IF_ERROR(flat.engine.Read(flat.weights, writer.Floats(flat.size)));
  if (FindNonFinite(absl::MakeSpan(writer.numbers).subspan(first)))
    return Diverged("the optimizer's state is not finite");
  return absl::OkStatus();
}

absl::Status Network::Restore(NumberReader& reader, bool with_weights) {
  const Backprop::Flat flat = pass_->flat();
  updates_ = reader.Count();
  const absl::Span<const float> state = reader.Floats(optimizer_->state_size());
  const absl::Span<const float> weights =
      reader.Floats(with_weights ? flat.size : 0);
  RETURN_IF_ERROR(reader.status());
  RETURN_IF_ERROR(optimizer_->WriteState(state));
  return with_weights ? flat.engine.Write(weights, flat.weights)
                      : absl::OkStatus();
}

int64_t Network::bytes() const {
  return pass_->bytes() + Optimizer::BytesFor(pass_->flat().size);
}

}  // namespace reflexd::learn
