#include "server/models/guards.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/models/action_port.h"
#include "server/models/inputs.h"

namespace reflexd {
namespace {

constexpr float kUnbounded = std::numeric_limits<float>::infinity();

bool BoundsAction(const GuardSettings& settings) {
  const auto& bounds = settings.bounds;
  return !bounds[kActionMin].empty() || !bounds[kActionMax].empty() ||
         !bounds[kMaxActionChange].empty();
}

// A bound for each element of the action, which may be a chunk of `horizon`.
absl::StatusOr<std::vector<float>> SpreadOver(Shape shape, int64_t horizon,
                                              Guard guard,
                                              const std::vector<float>& bounds,
                                              float unset) {
  std::vector<float> spread(ElementCount(shape), unset);
  if (horizon > 0) shape.erase(shape.begin());
  const int64_t size = ElementCount(shape);
  const int64_t given = std::ssize(bounds);
  if (given > 1 && given != size && (shape.empty() || given != shape.back())) {
    return Invalid(
        "%s has %d numbers for an action of %d values; give one, or one for "
        "each",
        GuardName(guard), given, size);
  }
  for (size_t i = 0; i < spread.size() && given > 0; ++i)
    spread[i] = bounds[i % given];
  return spread;
}

// The float that is furthest from `from` in the direction of `step`, and no
// further than that. Rounding to the nearest could overstep the bound.
float StepWithin(float from, float step) {
  const float to = from + step;
  return std::abs(double{to} - from) > std::abs(step) ? std::nextafter(to, from)
                                                      : to;
}

// An input's value in its normalizer's standard deviations, and back.
struct Standardized {
  Standardized(const Revision& revision, const InputFeature& feature) {
    const Node& node = revision.graph.nodes()[feature.node];
    const double scale = Standardize::Scale(
        node.parameter(Standardize::kPrecision)[feature.feature]);
    gain = feature.gain * scale;
    offset =
        (feature.offset - node.parameter(Standardize::kMean)[feature.feature]) *
        scale;
  }
  double Of(float value) const { return gain * value + offset; }
  float ValueAt(double deviation) const {
    return static_cast<float>((deviation - offset) / gain);
  }

  double gain;
  double offset;
};

// The standardizers that max-input-deviation has numbers for, in their order.
std::vector<size_t> GuardedNodes(const Version& version) {
  std::vector<size_t> nodes;
  if (!version.input_features().ok()) return nodes;
  for (const InputFeature& feature : *version.input_features()) {
    if (nodes.empty() || nodes.back() != feature.node)
      nodes.push_back(feature.node);
  }
  return nodes;
}

// What a guard's list of bounds is for. Empty unless all of it has names.
ElementNames BoundElements(const GuardSettings& settings, Guard guard,
                           const Version& version) {
  if (guard != kMaxInputDeviation) {
    const auto port = FindActionPort(version.graph(), settings.action_output);
    return port.ok() ? version.interface().outputs[*port] : ElementNames();
  }
  ElementNames all;
  const std::vector<size_t> nodes = GuardedNodes(version);
  for (size_t i = 0; i < nodes.size(); ++i) {
    const ElementNames& names = version.FeatureNames(nodes[i]);
    if (names.empty()) return {};
    // Several layers may each have the same joints.
    for (const std::string& name : names)
      all.push_back(i == 0 ? name : absl::StrFormat("%s (%d)", name, i + 1));
  }
  return all;
}

}  // namespace

absl::StatusOr<GuardSettings> CarryOver(GuardSettings settings,
                                        const Version& from,
                                        const Version& to) {
  for (const Guard guard : kGuards) {
    const std::vector<float> bounds = settings.bounds[guard];
    if (bounds.size() <= 1) continue;
    const ElementNames before = BoundElements(settings, guard, from);
    const ElementNames after = BoundElements(settings, guard, to);
    // Fit refuses a list of the wrong length.
    if (before == after || before.empty() || before.size() != after.size() ||
        bounds.size() % before.size() != 0)
      continue;
    for (size_t i = 0; i < after.size(); ++i) {
      const size_t place = std::ranges::find(before, after[i]) - before.begin();
      if (place == before.size()) {
        return Invalid(
            "the guards do not fit version %d: %s has no number for %s; give "
            "new bounds with the upload, or set one number for all",
            to.number(), GuardName(guard), Quote(after[i]));
      }
      for (size_t at = 0; at < bounds.size(); at += after.size())
        settings.bounds[guard][at + i] = bounds[at + place];
    }
  }
  return settings;
}

absl::StatusOr<std::shared_ptr<const Guards>> Guards::Fit(
    const GuardSettings& settings, const Version& version) {
  std::shared_ptr<Guards> guards(new Guards(version, settings.refuses));
  absl::Status status = guards->FitAction(settings);
  status.Update(guards->FitInputs(settings.bounds[kMaxInputDeviation]));
  RETURN_IF_ERROR(Within(
      absl::StrFormat("the guards do not fit version %d", version.number()),
      status));
  return guards;
}

absl::StatusOr<std::shared_ptr<const Guards>> Guards::FitChunk(
    const GuardSettings& settings, const Version& version,
    absl::string_view output) {
  const Graph& graph = version.graph();
  if (!output.empty()) RETURN_IF_ERROR(CheckOutputNames(version, {output}));
  ASSIGN_OR_RETURN(const size_t port,
                   FindActionPort(graph, output.empty() ? settings.action_output
                                                        : std::string(output)));
  const std::string name = Quote(graph.outputs()[port].name);
  if (BoundsAction(settings) &&
      FindActionPort(graph, settings.action_output).value_or(port) != port) {
    return Invalid(
        "the guards bound another output than %s; play that one, or set "
        "action-output",
        name);
  }
  const Shape& shape = graph.shape(graph.outputs()[port].value);
  if (shape.size() < 2 && (port != 0 || version.interface().chunk == 0)) {
    return Invalid(
        "output %s is %s, but a chunk is [horizon, actions]; step this model "
        "with a plain session, or give it the metadata 'reflexd.chunk'",
        name, ShapeText(shape));
  }
  std::shared_ptr<Guards> guards(new Guards(version, settings.refuses));
  guards->action_port_ = port;
  guards->horizon_ = shape[0];
  if (BoundsAction(settings)) RETURN_IF_ERROR(guards->FitBounds(settings));
  RETURN_IF_ERROR(guards->FitInputs(settings.bounds[kMaxInputDeviation]));
  return guards;
}

absl::Status Guards::FitAction(const GuardSettings& settings) {
  if (!BoundsAction(settings)) return absl::OkStatus();
  const Graph& graph = version_.graph();
  ASSIGN_OR_RETURN(action_port_, FindActionPort(graph, settings.action_output));
  if (action_port_ == 0 && version_.interface().chunk > 0)
    horizon_ = graph.shape(graph.outputs()[0].value)[0];
  return FitBounds(settings);
}

absl::Status Guards::FitBounds(const GuardSettings& settings) {
  const auto& bounds = settings.bounds;
  const Graph& graph = version_.graph();
  for (size_t port = 0; port < action_port_; ++port)
    action_offset_ += version_.plan().outputs[port].size;
  const Shape& shape = graph.shape(graph.outputs()[action_port_].value);
  const auto spread = [&](Guard guard, float unset) {
    return SpreadOver(shape, horizon_, guard, bounds[guard], unset);
  };
  ASSIGN_OR_RETURN(lowest_, spread(kActionMin, -kUnbounded));
  ASSIGN_OR_RETURN(highest_, spread(kActionMax, kUnbounded));
  for (size_t i = 0; i < lowest_.size(); ++i) {
    if (lowest_[i] <= highest_[i]) continue;
    return Invalid(
        "for %s, action-min %g is above action-max %g; change both together",
        ElementText(version_.interface().outputs[action_port_], i), lowest_[i],
        highest_[i]);
  }
  if (bounds[kMaxActionChange].empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(change_, spread(kMaxActionChange, kUnbounded));
  return FitPose();
}

absl::Status Guards::FitPose() {
  const std::vector<Port>& ports = version_.graph().inputs();
  const auto port = std::ranges::find(ports, "joint_position", &Port::name);
  if (port == ports.end()) return absl::OkStatus();
  pose_port_ = port - ports.begin();
  // Of a history, the pose is the last tick.
  const int64_t ticks =
      std::max<int64_t>(version_.interface().observation_history, 1);
  const int64_t size = version_.plan().inputs[pose_port_].size / ticks;
  const size_t moves = action_size() / std::max<int64_t>(horizon_, 1);
  const Shape& shape =
      version_.graph().shape(version_.graph().outputs()[action_port_].value);
  const ElementNames& read = version_.interface().inputs[pose_port_];
  const ElementNames& moved = version_.interface().outputs[action_port_];
  const bool by_name = !read.empty() && !moved.empty();
  if (!by_name && std::cmp_not_equal(size, moves) &&
      (shape.empty() || size != shape.back())) {
    return Invalid(
        "max-action-change bounds a first action from 'joint_position', which "
        "has %d values for an action of %d; name the elements of both",
        size, moves);
  }
  for (size_t i = 0; i < moves; ++i) {
    const auto place =
        by_name ? std::ranges::find(read, moved[i % moved.size()]) : read.end();
    if (by_name && place == read.end()) {
      return Invalid(
          "max-action-change bounds a first action from 'joint_position', "
          "which has no joint %s; give both the same names",
          Quote(moved[i % moved.size()]));
    }
    const size_t element = by_name ? place - read.begin() : i;
    pose_elements_.push_back((ticks - 1) * size + element % size);
  }
  return absl::OkStatus();
}

absl::Status Guards::FitInputs(const std::vector<float>& bounds) {
  if (bounds.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(features_,
                   Within("max-input-deviation", version_.input_features()));
  if (features_.empty()) {
    return Invalid(
        "max-input-deviation needs a standardize layer that reads an input, "
        "and it has none; set that guard to none");
  }
  std::vector<size_t> starts(version_.graph().nodes().size());
  size_t count = 0;
  for (const size_t node : GuardedNodes(version_)) {
    starts[node] = count;
    count +=
        version_.graph().nodes()[node].parameter(Standardize::kMean).size();
  }
  if (bounds.size() != 1 && bounds.size() != count) {
    return Invalid(
        "max-input-deviation has %d numbers for %d normalized features; give "
        "one, or one for each",
        bounds.size(), count);
  }
  for (const InputFeature& feature : features_) {
    deviations_.push_back(
        bounds[(starts[feature.node] + feature.feature) % bounds.size()]);
  }
  return absl::OkStatus();
}

GuardVerdict Guards::CheckInputs(const Revision& revision,
                                 absl::Span<const InputValues> ports,
                                 int64_t row) const {
  const Plan& plan = version_.plan();
  for (size_t i = 0; i < features_.size(); ++i) {
    const InputFeature& feature = features_[i];
    const float value =
        ports[feature.port]
             [row * plan.inputs[feature.port].size + feature.element];
    const double deviation =
        std::abs(Standardized(revision, feature).Of(value));
    if (deviation <= deviations_[i]) continue;
    if (!refuses_) return {SetOf(kMaxInputDeviation)};
    return {SetOf(kMaxInputDeviation),
            absl::OutOfRangeError(absl::StrFormat(
                "%s of input %s is %g, which is %.3g standard deviations from "
                "its mean, and max-input-deviation is %g; check that sensor "
                "and its units",
                ElementText(version_.interface().inputs[feature.port],
                            feature.element),
                Quote(version_.graph().inputs()[feature.port].name), value,
                deviation, deviations_[i]))};
  }
  return {};
}

void Guards::ClampInputs(const Revision& revision,
                         absl::Span<float* const> ports, int64_t row) const {
  const Plan& plan = version_.plan();
  for (size_t i = 0; i < features_.size(); ++i) {
    const InputFeature& feature = features_[i];
    float& value = ports[feature.port][row * plan.inputs[feature.port].size +
                                       feature.element];
    const Standardized standardized(revision, feature);
    const double deviation = standardized.Of(value);
    if (std::abs(deviation) > deviations_[i])
      value = standardized.ValueAt(std::copysign(deviations_[i], deviation));
  }
}

void Guards::ReadPose(absl::Span<const InputValues> ports, int64_t row,
                      std::vector<float>& pose) const {
  pose.clear();
  for (const uint32_t element : pose_elements_) {
    pose.push_back(
        ports[pose_port_]
             [row * version_.plan().inputs[pose_port_].size + element]);
  }
}

GuardVerdict Guards::ClampAction(absl::Span<const float> before,
                                 float* action) const {
  GuardVerdict verdict;
  const size_t size = lowest_.size() / std::max<int64_t>(horizon_, 1);
  for (size_t i = 0; i < lowest_.size(); ++i) {
    const float value = action[i];
    // Each later action of a chunk is bounded from the one before it.
    const float from = i >= size        ? action[i - size]
                       : before.empty() ? value
                                        : before[i];
    const bool jumps =
        !change_.empty() && std::abs(double{value} - from) > change_[i];
    const float reachable =
        jumps ? StepWithin(from, std::copysign(change_[i], value - from))
              : value;
    const GuardSet broken =
        (jumps ? SetOf(kMaxActionChange) : 0) |
        (std::min(value, reachable) < lowest_[i] ? SetOf(kActionMin) : 0) |
        (std::max(value, reachable) > highest_[i] ? SetOf(kActionMax) : 0);
    if (broken == 0) continue;
    if (refuses_ && verdict.broken == 0)
      verdict.refusal = RefusalOfAction(i, value, broken, from);
    verdict.broken |= broken;
    action[i] = std::clamp(reachable, lowest_[i], highest_[i]);
  }
  return verdict;
}

absl::Status Guards::RefusalOfAction(size_t element, float value,
                                     GuardSet broken, float before) const {
  const std::string how =
      value < lowest_[element]
          ? absl::StrFormat("below action-min %g", lowest_[element])
      : value > highest_[element] || (broken & SetOf(kMaxActionChange)) == 0
          ? absl::StrFormat("above action-max %g", highest_[element])
          : absl::StrFormat("more than max-action-change %g from %g",
                            change_[element], before);
  return absl::OutOfRangeError(absl::StrFormat(
      "%s of output %s would be %g, which is %s; check the input, or change "
      "that guard or on-violation",
      ElementText(version_.interface().outputs[action_port_], element),
      Quote(version_.graph().outputs()[action_port_].name), value, how));
}

absl::Span<float* const> ClampedInputs::Edit(
    const Plan& plan, absl::Span<const InputValues> sent) {
  if (ports_.empty()) {
    ports_.assign(sent.begin(), sent.end());
    copies_.assign(sent.size(), nullptr);
    values_.resize(sent.size());
  }
  for (size_t port = 0; port < sent.size(); ++port) {
    if (plan.inputs[port].whole || copies_[port] != nullptr) continue;
    values_[port].resize(sent[port].size());
    copies_[port] = values_[port].data();
    sent[port].CopyTo(copies_[port]);
    ports_[port] = values_[port];
  }
  return copies_;
}

}  // namespace reflexd
