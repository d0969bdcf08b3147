#include "server/replay/difference_tally.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

constexpr size_t kMostElementsListed = 1024;

}  // namespace

void DifferenceTally::Spread::Offer(const Place& place) {
  if (place.version != nullptr &&
      (largest.version == nullptr || place.difference > largest.difference))
    largest = place;
}

double DifferenceTally::Spread::RootMeanSquare() const {
  return values == 0 ? 0 : std::sqrt(squares / static_cast<double>(values));
}

absl::Status DifferenceTally::Start(
    absl::Span<const VersionReplay* const> versions) {
  const Shape& leading = recording_.leading_axes();
  const int64_t rows = ElementCount(leading);
  int64_t floats = 2;  // Of each row in the response.
  std::map<std::string, std::pair<const Graph*, const Port*>> compared;
  for (const VersionReplay* replay : versions) {
    const Graph& graph = replay->version().graph();
    for (size_t i = 0; i < graph.outputs().size(); ++i) {
      const Port& port = graph.outputs()[i];
      if (replay->outputs()[i].recorded != nullptr &&
          compared.try_emplace(port.name, &graph, &port).second &&
          request_.return_outputs())
        floats += graph.size(port.value);
    }
  }
  RETURN_IF_ERROR(CheckReplySize(rows, floats));
  // The response is held twice while it is serialized.
  RETURN_IF_ERROR(
      TakeReplayMemory(share_, 2 * rows * floats * int64_t{sizeof(float)}));
  for (const auto& [name, output] : compared)
    RETURN_IF_ERROR(AddOutput(*output.first, *output.second));

  differences_ = StartArray(*response_.mutable_differences(), {});
  api::Tensor& approximate = *response_.mutable_approximate();
  approximate.mutable_shape()->Add(leading.begin(), leading.end());
  approximate.set_dtype(api::DATA_TYPE_BOOL);
  approximate.mutable_raw()->resize(rows);
  return absl::OkStatus();
}

absl::Status DifferenceTally::AddOutput(const Graph& graph, const Port& port) {
  const int64_t size = graph.size(port.value);
  RETURN_IF_ERROR(TakeReplayMemory(share_, size * int64_t{sizeof(Spread)}));
  OutputTally& output = outputs_[port.name];
  output.elements.resize(size);
  if (request_.return_outputs()) {
    api::Tensor& tensor = *response_.add_outputs();
    tensor.set_name(port.name);
    output.returned = StartArray(tensor, graph.shape(port.value));
  }
  return absl::OkStatus();
}

float* DifferenceTally::StartArray(api::Tensor& tensor,
                                   const Shape& row_shape) const {
  for (const Shape* axes : {&recording_.leading_axes(), &row_shape})
    tensor.mutable_shape()->Add(axes->begin(), axes->end());
  tensor.mutable_values()->Resize(
      static_cast<int>(ElementCount(tensor.shape())),
      std::numeric_limits<float>::quiet_NaN());
  return tensor.mutable_values()->mutable_data();
}

void DifferenceTally::AddSkipped(const UploadedStep& step) {
  ++sessions_[step.session].skipped;
}

absl::StatusOr<bool> DifferenceTally::Add(const UploadedStep& step,
                                          const ReplayedStep& result,
                                          const VersionReplay& replay) {
  Session& session = sessions_[step.session];
  if (result.is_skipped || !result.refusal.ok()) {
    ++(result.is_skipped ? session.skipped : session.refused);
    return false;
  }
  Spread row;
  differences_[step.row] = 0;
  for (size_t port = 0; port < replay.outputs().size(); ++port) {
    if (replay.outputs()[port].recorded != nullptr)
      RETURN_IF_ERROR(Compare(step, replay, port, row));
  }
  const bool differs = row.largest.version != nullptr;
  session.Add({.steps = 1,
               .different = differs ? 1 : 0,
               .approximate = result.is_approximate() ? 1 : 0,
               .spread = row});
  if (session.first.version == nullptr) session.first = row.largest;
  (*response_.mutable_approximate()->mutable_raw())[step.row] =
      static_cast<char>(result.is_approximate());
  return differs;
}

absl::Status DifferenceTally::Compare(const UploadedStep& step,
                                      const VersionReplay& replay, size_t port,
                                      Spread& row) {
  const std::string& name = replay.version().graph().outputs()[port].name;
  const absl::Span<const float> replayed = replay.outputs()[port].values;
  const int64_t size = std::ssize(replayed);
  recorded_.resize(size);
  replay.outputs()[port].recorded->Read(step.row * size,
                                        absl::MakeSpan(recorded_));
  if (FindNonFinite(recorded_))
    return Invalid("output %s is not finite; no robot got that", Quote(name));

  OutputTally& output = outputs_.at(name);
  if (output.returned != nullptr)
    std::ranges::copy(replayed, output.returned + step.row * size);
  float& largest = differences_[step.row];
  for (size_t i = 0; i < replayed.size(); ++i) {
    const double difference = std::abs(double{replayed[i]} - recorded_[i]);
    largest = std::max(largest, static_cast<float>(difference));
    const bool differs = request_.tolerance() > 0
                             ? difference > request_.tolerance()
                             : std::bit_cast<uint32_t>(replayed[i]) !=
                                   std::bit_cast<uint32_t>(recorded_[i]);
    for (Spread* spread : {&row, &output.elements[i]}) {
      spread->squares += difference * difference;
      ++spread->values;
      if (!differs) continue;
      spread->Offer({step, &replay.version(), port, i, recorded_[i],
                     replayed[i], difference});
    }
  }
  return absl::OkStatus();
}

void DifferenceTally::Session::Add(const Session& other) {
  steps += other.steps;
  different += other.different;
  approximate += other.approximate;
  refused += other.refused;
  skipped += other.skipped;
  spread.squares += other.spread.squares;
  spread.values += other.spread.values;
  spread.Offer(other.spread.largest);
}

void DifferenceTally::Finish() {
  Session all;
  for (const auto& [index, session] : sessions_) {
    api::ReplaySummary& summary = *response_.add_sessions();
    summary.set_session(request_.session_names(static_cast<int>(index)));
    Describe(session, summary);
    all.Add(session);
    if (session.first.version != nullptr &&
        (all.first.version == nullptr ||
         session.first.step.time < all.first.step.time))
      all.first = session.first;
  }
  Describe(all, *response_.mutable_summary());
  auto& listed = *response_.mutable_sessions();
  std::stable_sort(listed.pointer_begin(), listed.pointer_end(),
                   [](const auto* a, const auto* b) {
                     return a->largest().difference() >
                            b->largest().difference();
                   });
  ListElements();
}

void DifferenceTally::ListElements() {
  std::vector<const Spread*> different;
  for (const auto& [name, output] : outputs_) {
    for (const Spread& element : output.elements) {
      if (element.largest.version != nullptr) different.push_back(&element);
    }
  }
  std::ranges::stable_sort(different, std::greater(), [](const Spread* spread) {
    return spread->largest.difference;
  });
  different.resize(std::min(different.size(), kMostElementsListed));
  for (const Spread* spread : different) {
    api::ReplayedElement& element = *response_.add_elements();
    element.set_root_mean_square(spread->RootMeanSquare());
    Describe(spread->largest, *element.mutable_largest());
  }
}

void DifferenceTally::Describe(const Session& session,
                               api::ReplaySummary& message) const {
  message.set_steps(session.steps);
  message.set_different_steps(session.different);
  message.set_approximate_steps(session.approximate);
  message.set_refused_steps(session.refused);
  message.set_skipped_steps(session.skipped);
  message.set_root_mean_square(session.spread.RootMeanSquare());
  if (session.different == 0) return;
  Describe(session.first, *message.mutable_first());
  Describe(session.spread.largest, *message.mutable_largest());
}

void DifferenceTally::Describe(const Place& place,
                               api::ReplayDifference& message) const {
  message.set_session(
      request_.session_names(static_cast<int>(place.step.session)));
  message.set_step(place.step.step);
  message.set_time(place.step.time);
  message.set_output(place.version->graph().outputs()[place.port].name);
  message.set_element(place.element);
  const ElementNames& names = place.version->interface().outputs[place.port];
  if (!names.empty())
    message.set_element_name(names[place.element % names.size()]);
  message.set_recorded(place.recorded);
  message.set_replayed(place.replayed);
  message.set_difference(place.difference);
}

}  // namespace reflexd
