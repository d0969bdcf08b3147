#include "server/models/joint_order.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd {
namespace {

// Matches a caller's joints to one port after another.
class JointMatcher {
 public:
  absl::Status Start(absl::Span<const absl::string_view> joints) {
    constexpr size_t kMaxJoints = 4096;
    if (joints.size() > kMaxJoints)
      return Invalid("%d joints are over the limit of %d", joints.size(),
                     kMaxJoints);
    joints_ = joints;
    used_.assign(joints.size(), false);
    for (size_t i = 0; i < joints.size(); ++i) {
      const auto [first, added] = positions_.emplace(joints[i], i);
      if (added) continue;
      return Invalid("joint %s is listed twice, at %d and at %d; list it once",
                     Quote(joints[i]), first->second, i);
    }
    return absl::OkStatus();
  }

  // Where the port has each of the caller's elements, or nothing if their
  // orders agree.
  absl::StatusOr<std::vector<uint32_t>> Match(const ElementNames& names) {
    const auto is_listed = [&](const std::string& name) {
      return positions_.contains(name);
    };
    const auto listed = std::ranges::count_if(names, is_listed);
    if (listed == 0) return std::vector<uint32_t>();
    if (listed < std::ssize(names)) {
      return Invalid(
          "joint %s is missing: the port has %d joints, and the request's %d "
          "include %d of them; list them all",
          Quote(*std::ranges::find_if_not(names, is_listed)), names.size(),
          joints_.size(), listed);
    }
    std::vector<uint32_t> places(names.size());
    std::iota(places.begin(), places.end(), 0);
    std::ranges::sort(places, {},
                      [&](uint32_t i) { return positions_.at(names[i]); });
    for (const std::string& name : names) used_[positions_.at(name)] = true;
    if (std::ranges::is_sorted(places)) places.clear();
    return places;
  }

  absl::Status CheckAllUsed() const {
    const auto unused = std::find(used_.begin(), used_.end(), false);
    if (unused == used_.end()) return absl::OkStatus();
    const auto known = std::count(used_.begin(), used_.end(), true);
    return Invalid(
        "no port has a joint %s, and it knows %d of the request's %d; %s",
        Quote(joints_[unused - used_.begin()]), known, joints_.size(),
        known > 0 ? "leave the others out"
                  : "'reflexctl describe' shows its names, and "
                    "'reflexd-convert --joint-names' gives it some");
  }

 private:
  absl::Span<const absl::string_view> joints_;
  absl::flat_hash_map<absl::string_view, size_t> positions_;
  std::vector<bool> used_;
};

}  // namespace

absl::Status JointOrder::Prepare(const Version& version,
                                 absl::Span<const absl::string_view> joints) {
  if (ports_id_ == version.ports_id() && std::ranges::equal(joints, joints_))
    return absl::OkStatus();
  JointOrder order;
  JointMatcher matcher;
  RETURN_IF_ERROR(matcher.Start(joints));
  const auto match = [&](const std::vector<Port>& ports,
                         const std::vector<ElementNames>& names,
                         std::vector<Places>& places) -> absl::Status {
    for (size_t i = 0; i < ports.size(); ++i) {
      ASSIGN_OR_RETURN(
          places.emplace_back(),
          Within("port " + Quote(ports[i].name), matcher.Match(names[i])));
      order.reorders_ |= !places.back().empty();
    }
    return absl::OkStatus();
  };
  const Graph& graph = version.graph();
  absl::Status status =
      match(graph.inputs(), version.interface().inputs, order.inputs_);
  status.Update(
      match(graph.outputs(), version.interface().outputs, order.outputs_));
  status.Update(matcher.CheckAllUsed());
  RETURN_IF_ERROR(
      Within(absl::StrFormat("version %d", version.number()), status));
  order.ports_id_ = version.ports_id();
  order.joints_ = std::vector<std::string>(joints.begin(), joints.end());
  *this = std::move(order);
  return absl::OkStatus();
}

void JointOrder::ToModel(const Places& places, InputValues from, float* to) {
  if (places.empty()) return void(from.CopyTo(to));
  const auto reorder = [&](auto values) {
    for (size_t at = 0; at < values.size(); at += places.size()) {
      for (size_t i = 0; i < places.size(); ++i)
        to[at + places[i]] = values[at + i];
    }
  };
  from.are_bytes() ? reorder(from.bytes()) : reorder(from.floats());
}

void JointOrder::InputToModel(size_t port, InputValues from, float* to) const {
  ToModel(inputs_[port], from, to);
}

void JointOrder::OutputToModel(size_t port, InputValues from, float* to) const {
  ToModel(outputs_[port], from, to);
}

void JointOrder::OutputToCaller(size_t port, absl::Span<const float> from,
                                float* to) const {
  const Places& places = outputs_[port];
  if (places.empty()) return void(std::ranges::copy(from, to));
  for (size_t at = 0; at < from.size(); at += places.size()) {
    for (size_t i = 0; i < places.size(); ++i)
      to[at + i] = from[at + places[i]];
  }
}

void JointOrder::InputsToModel(absl::Span<InputValues> ports,
                               std::vector<float>& storage) const {
  if (!reorders_) return;
  size_t total = 0;
  for (size_t port = 0; port < ports.size(); ++port)
    total += inputs_[port].empty() ? 0 : ports[port].size();
  storage.resize(total);
  float* next = storage.data();
  for (size_t port = 0; port < ports.size(); ++port) {
    if (inputs_[port].empty()) continue;
    const size_t size = ports[port].size();
    InputToModel(port, ports[port], next);
    ports[port] = {std::exchange(next, next + size), size};
  }
}

ElementNames InOrderOf(absl::Span<const absl::string_view> joints,
                       const ElementNames& names) {
  JointMatcher matcher;
  if (!matcher.Start(joints).ok()) return {};
  const auto places = matcher.Match(names);
  if (!places.ok()) return {};
  ElementNames ordered = names;
  for (size_t i = 0; i < places->size(); ++i) ordered[i] = names[(*places)[i]];
  return ordered;
}

}  // namespace reflexd
