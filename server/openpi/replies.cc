#include "server/openpi/replies.h"

#include <algorithm>
#include <cmath>
#include <msgpack.hpp>
#include <variant>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/formats/json_value.h"
#include "server/models/action_port.h"
#include "server/models/packed_elements.h"

namespace reflexd::openpi {
namespace {

constexpr char kMetadataKey[] = "reflexd.openpi_metadata";
// Of a reply. An output with one of these names is left out.
constexpr absl::string_view kOwnKeys[] = {"actions", "clamped", "model_version",
                                          "policy_timing", "server_timing"};

class Packer {
 public:
  std::string Take() { return std::move(sink_.bytes); }

  Packer& Map(size_t members) {
    packer_.pack_map(members);
    return *this;
  }
  Packer& Text(absl::string_view text) {
    packer_.pack_str(text.size()).pack_str_body(text.data(), text.size());
    return *this;
  }
  Packer& Bytes(absl::string_view bytes) {
    packer_.pack_bin(bytes.size()).pack_bin_body(bytes.data(), bytes.size());
    return *this;
  }
  template <typename T>
  Packer& Plain(const T& value) {
    packer_.pack(value);
    return *this;
  }

  // As NumPy's array, of int64 for a port of whole numbers and else of float32.
  void Array(const Port& port, const Shape& shape,
             absl::Span<const float> values) {
    const bool whole = WholeRangeOf(port.type).has_value();
    std::string data;
    PackElements(whole ? ElementType::kInt64 : ElementType::kFloat32,
                 values.first(ElementCount(shape)), data);
    Map(4).Bytes("__ndarray__").Plain(true).Bytes("data").Bytes(data);
    Bytes("dtype").Text(whole ? "<i8" : "<f4").Bytes("shape").Plain(shape);
  }

  void Lists(absl::Span<const int64_t> shape, absl::Span<const float> values) {
    if (shape.empty()) {
      Plain(values[0]);
      return;
    }
    packer_.pack_array(shape[0]);
    const size_t size = values.size() / shape[0];
    for (size_t at = 0; at < values.size(); at += size)
      Lists(shape.subspan(1), values.subspan(at, size));
  }

  void Value(const Json& json) {
    std::visit([this](const auto& value) { this->Value(value); }, json.value);
  }

 private:
  struct Sink {
    void write(const char* more, size_t size) { bytes.append(more, size); }
    std::string bytes;
  };

  void Value(std::monostate /*null*/) { packer_.pack_nil(); }
  void Value(bool value) { Plain(value); }
  void Value(double number) {
    const bool whole =
        std::abs(number) < 0x1p53 && number == std::floor(number);
    whole ? Plain(static_cast<int64_t>(number)) : Plain(number);
  }
  void Value(const std::string& text) { Text(text); }
  void Value(const Json::Object& members) {
    Map(members.size());
    for (const auto& [key, value] : members) Text(key).Value(value);
  }
  template <typename Item>
  void Value(const std::vector<Item>& items) {
    packer_.pack_array(items.size());
    for (const Item& item : items) Value(item);
  }

  Sink sink_;
  msgpack::packer<Sink> packer_{sink_};
};

}  // namespace

absl::StatusOr<ActionLayout> ActionLayout::Of(const ModelSnapshot& snapshot,
                                              const Version& version) {
  const Graph& graph = version.graph();
  const std::string& named = snapshot.guard_settings.action_output;
  absl::StatusOr<size_t> port = FindActionPort(graph, named);
  if (!port.ok() && named.empty()) port = FindActionPort(graph, "actions");
  RETURN_IF_ERROR(port.status());
  Shape shape = graph.shape(graph.outputs()[*port].value);
  const bool marked = version.interface().chunk > 0 && *port == 0;
  if (marked) {
    shape[0] = version.interface().chunk;
  } else if (shape.size() < 2) {
    shape.insert(shape.begin(), 1);
  }
  if ((marked || shape[0] > 1) &&
      !snapshot.guard_settings.bounds[kMaxActionChange].empty()) {
    return absl::FailedPreconditionError(
        "max-action-change cannot hold from one chunk to the next, since this "
        "protocol does not tell how much of a chunk was played; use "
        "chunk_session, or unset that guard");
  }
  return ActionLayout{*port, std::move(shape)};
}

absl::StatusOr<std::string> PackMetadata(const ModelSnapshot& snapshot) {
  const Version& version = *snapshot.active;
  const Graph& graph = version.graph();
  ASSIGN_OR_RETURN(const ActionLayout layout,
                   ActionLayout::Of(snapshot, version));
  Packer packer;
  if (const auto own = graph.metadata().find(kMetadataKey);
      own != graph.metadata().end()) {
    ASSIGN_OR_RETURN(const Json json,
                     Within(kMetadataKey, ParseJsonText(own->second)));
    if (json.As<Json::Object>() == nullptr)
      return Invalid("%s must be a JSON object", kMetadataKey);
    packer.Value(json);
    return packer.Take();
  }
  packer.Map(4).Text("model").Text(snapshot.name);
  packer.Text("model_version").Plain(version.number());
  packer.Text("actions").Plain(layout.shape);
  packer.Text("inputs").Map(graph.inputs().size());
  for (const Port& port : graph.inputs())
    packer.Text(port.name).Plain(graph.shape(port.value));
  return packer.Take();
}

std::string PackErrorMetadata(const absl::Status& error) {
  return Packer().Map(1).Text("error").Text(Printable(error.message())).Take();
}

std::string PackActions(const StepResult& result, const ActionLayout& layout,
                        Duration time) {
  const RowResult& row = result.rows[0];
  const Graph& graph = row.version->graph();
  const std::vector<Port>& ports = graph.outputs();
  std::vector<size_t> others;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (i != layout.port && std::ranges::count(kOwnKeys, ports[i].name) == 0)
      others.push_back(i);
  }
  Packer packer;
  packer.Map(4 + others.size() + (row.clamped != 0 ? 1 : 0)).Text("actions");
  packer.Array(ports[layout.port], layout.shape, result.outputs[layout.port]);
  // Not as arrays, since the chunk broker would take their first axis for time.
  for (const size_t i : others)
    packer.Text(ports[i].name)
        .Lists(graph.shape(ports[i].value), result.outputs[i]);
  if (row.clamped != 0) packer.Text("clamped").Text(GuardNames(row.clamped));
  packer.Text("model_version").Plain(row.version->number());
  const auto add_timing = [&](absl::string_view key, Duration taken) {
    packer.Text(key).Map(1).Text("infer_ms").Plain(1000 * Seconds(taken));
  };
  add_timing("policy_timing", Clock().Now() - result.admitted);
  add_timing("server_timing", time);
  return packer.Take();
}

}  // namespace reflexd::openpi
