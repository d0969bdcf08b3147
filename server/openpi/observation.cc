#include "server/openpi/observation.h"

#include <algorithm>
#include <msgpack.hpp>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/openpi/arrays.h"

namespace reflexd::openpi {
namespace {

// Keys under a longer path are ignored, so that none is copied at length.
constexpr size_t kMaxPathBytes = 1024;

// Checks a message before anything is allocated for it. A list or a map counts
// by the size that it claims, which is what unpacking would reserve.
class LimitsVisitor : public msgpack::null_visitor {
 public:
  bool start_array(uint32_t items) { return Enter(items, 0); }
  bool start_map(uint32_t members) {
    return Enter(int64_t{2} * members, members);
  }
  bool end_array() { return Leave(); }
  bool end_map() { return Leave(); }

  const absl::Status& excess() const { return excess_; }

 private:
  bool Enter(int64_t values, int64_t keys) {
    if (++depth_ > kMaxDepth) {
      excess_ = Invalid("the message is nested over %d deep", kMaxDepth);
    } else if ((keys_ += keys) > kMaxKeys) {
      excess_ = Invalid("the message has over %d keys", kMaxKeys);
    } else if ((values_ += values) > kMaxValues) {
      excess_ = Invalid(
          "the message has over %d values; send NumPy arrays in place of lists",
          kMaxValues);
    }
    return excess_.ok();
  }

  bool Leave() {
    --depth_;
    return true;
  }

  int depth_ = 0;
  int64_t keys_ = 0;
  int64_t values_ = 0;
  absl::Status excess_;
};

bool BorrowAlways(msgpack::type::object_type /*type*/, size_t /*size*/,
                  void* /*data*/) {
  return true;
}

// LeRobot parts its names with '.' where openpi has '/'.
bool IsSeparator(char letter) { return letter == '/' || letter == '.'; }

bool IsSamePath(absl::string_view a, absl::string_view b) {
  return std::ranges::equal(a, b, [](char x, char y) {
    return x == y || (IsSeparator(x) && IsSeparator(y));
  });
}

// What comes before `end` in `path`, if that is whole parts. Otherwise empty.
absl::string_view PartsBefore(absl::string_view path, absl::string_view end) {
  if (path.size() <= end.size()) return "";
  const size_t separator = path.size() - end.size() - 1;
  return IsSeparator(path[separator]) &&
                 IsSamePath(path.substr(separator + 1), end)
             ? path.substr(0, separator)
             : "";
}

// From the worst to the best.
enum class Match { kNone, kEndOfKey, kWithoutPrefix, kSamePath, kExact };

Match MatchOf(absl::string_view key, absl::string_view port) {
  if (key == port) return Match::kExact;
  if (IsSamePath(key, port)) return Match::kSamePath;
  const absl::string_view before = PartsBefore(key, port);
  if (before == "observation" || PartsBefore(port, key) == "observation")
    return Match::kWithoutPrefix;
  return before.empty() ? Match::kNone : Match::kEndOfKey;
}

// Whether `value` is a single observation for an input that is a history.
bool IsOneTick(const msgpack::object& value, const Version& version,
               const Shape& shape) {
  std::vector<float> unpacked;
  return version.interface().observation_history > 0 &&
         ReadArray(value, Shape(shape.begin() + 1, shape.end()), unpacked).ok();
}

absl::Status LacksHistory(const Shape& shape) {
  return Invalid(
      "it is one observation, but the model reads a history of %d consecutive "
      "control ticks, and this protocol's requests need not be consecutive; "
      "send those ticks as %s, oldest first, or use Reflexd's chunk_session, "
      "which keeps them",
      shape[0], ShapeText(shape));
}

}  // namespace

absl::Status Observation::Parse(absl::string_view message) {
  entries_.clear();
  parsed_ = {};
  LimitsVisitor limits;
  size_t used = 0;
  const bool is_whole =
      msgpack::parse(message.data(), message.size(), used, limits) &&
      used == message.size();
  RETURN_IF_ERROR(limits.excess());
  if (!is_whole) {
    return Invalid(
        "the message is not one whole msgpack value; pack it with "
        "openpi_client.msgpack_numpy");
  }
  try {
    parsed_ = msgpack::unpack(message.data(), message.size(), BorrowAlways);
  } catch (const msgpack::unpack_error& error) {
    return Invalid("the message is not msgpack: %s", error.what());
  }
  if (parsed_->type != msgpack::type::MAP || IsNumpy(*parsed_))
    return Invalid("the message must be a map, with a key for each input");
  AddEntries(*parsed_, "");
  return absl::OkStatus();
}

void Observation::AddEntries(const msgpack::object& map,
                             const std::string& prefix) {
  for (const auto& member :
       absl::MakeConstSpan(map.via.map.ptr, map.via.map.size)) {
    const absl::string_view key = TextOf(member.key);
    if (key.empty() || prefix.size() + key.size() > kMaxPathBytes) continue;
    if (member.val.type == msgpack::type::MAP && !IsNumpy(member.val)) {
      AddEntries(member.val, absl::StrCat(prefix, key, "/"));
    } else {
      entries_.push_back({absl::StrCat(prefix, key), &member.val});
    }
  }
}

absl::string_view Observation::Text(absl::string_view key) const {
  const msgpack::object* value = MemberOf(*parsed_, key);
  return value == nullptr ? "" : TextOf(*value);
}

absl::StatusOr<const Observation::Entry*> Observation::FindEntry(
    absl::string_view port) const {
  Match best = Match::kNone;
  const Entry* found = nullptr;
  const Entry* rival = nullptr;
  for (const Entry& entry : entries_) {
    const Match match = MatchOf(entry.path, port);
    if (match == Match::kNone || match < best) continue;
    rival = match == best ? found : nullptr;
    found = &entry;
    best = match;
  }
  if (rival != nullptr) {
    return Invalid("both %s and %s fit input %s; send only one of them",
                   Quote(rival->path), Quote(found->path), Quote(port));
  }
  if (found != nullptr) return found;
  constexpr size_t kMostListed = 16;
  std::string keys;
  for (const Entry& entry :
       absl::MakeConstSpan(entries_).subspan(0, kMostListed))
    absl::StrAppend(&keys, keys.empty() ? "" : ", ", Quote(entry.path));
  return Invalid("no key is named like input %s; the keys are [%s%s]",
                 Quote(port), keys,
                 entries_.size() > kMostListed ? ", ..." : "");
}

absl::Status Observation::ReadInputs(const Version& version,
                                     std::vector<InputTensor>& views) {
  const Graph& graph = version.graph();
  const std::vector<Port>& ports = graph.inputs();
  std::vector<const Entry*> taken;
  views.clear();
  values_.resize(ports.size());
  for (size_t i = 0; i < ports.size(); ++i) {
    const absl::StatusOr<const Entry*> entry = FindEntry(ports[i].name);
    if (!entry.ok()) {
      return Invalid("%s, and the model takes %s", entry.status().message(),
                     PortsText(graph, ports));
    }
    const std::string& key = (*entry)->path;
    if (const auto twin = std::ranges::find(taken, *entry);
        twin != taken.end()) {
      return Invalid(
          "key %s fits both input %s and input %s; send each its own",
          Quote(key), Quote(ports[twin - taken.begin()].name),
          Quote(ports[i].name));
    }
    taken.push_back(*entry);
    const Shape& shape = graph.shape(ports[i].value);
    const absl::StatusOr<InputTensor> array =
        ReadArray(*(*entry)->value, shape, values_[i]);
    if (!array.ok()) {
      return Within("key " + Quote(key),
                    IsOneTick(*(*entry)->value, version, shape)
                        ? LacksHistory(shape)
                        : array.status());
    }
    views.emplace_back(*array).name = ports[i].name;
  }
  return absl::OkStatus();
}

}  // namespace reflexd::openpi
