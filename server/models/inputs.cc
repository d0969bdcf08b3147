#include "server/models/inputs.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/models/joint_order.h"

namespace reflexd {
namespace {

// The leading axes of a tensor; no more than two.
struct Leading {
  int64_t steps = 0;  // 0 when there is no such axis.
  int64_t rows = 0;

  int64_t total() const { return std::max<int64_t>(steps, 1) * rows; }
  bool operator==(const Leading&) const = default;
};

absl::StatusOr<Leading> LeadingAxes(const InputTensor& input,
                                    const Shape& row_shape) {
  const int64_t count = std::ssize(input.values);
  const int64_t row_size = ElementCount(row_shape);
  if (input.shape.empty()) {
    if (count > 0 && count % row_size == 0) return Leading{0, count / row_size};
    return Invalid("it takes %d values a row but got %d", row_size, count);
  }
  const int64_t extra = std::ssize(input.shape) - std::ssize(row_shape);
  if (extra < 0 || extra > 2 ||
      input.shape.subspan(extra) != absl::MakeConstSpan(row_shape)) {
    return Invalid("its shape must be leading axes and then %s, not %s",
                   ShapeText(row_shape), ShapeText(input.shape));
  }
  const auto leading = CheckedElementCount(input.shape.first(extra), count);
  if (!leading.ok() || *leading * row_size != count) {
    return Invalid("shape %s does not fit its %d values",
                   ShapeText(input.shape), count);
  }
  return extra == 2 ? Leading{input.shape[0], input.shape[1]}
                    : Leading{0, *leading};
}

// Flags such as "episode starts" often come as a column, [B, 1], for a port
// whose rows are single numbers. Alone, that shape is also B steps of one row.
InputTensor WithoutColumnAxis(InputTensor input, const Shape& row_shape,
                              absl::Span<const InputTensor> all) {
  if (!row_shape.empty() || input.shape.size() < 2 || input.shape.back() != 1)
    return input;
  if (input.shape.size() > 2) {
    input.shape.remove_suffix(1);
  } else if (std::ranges::any_of(all,
                                 [&](const InputTensor& other) {
                                   return !other.shape.empty() &&
                                          other.shape != input.shape;
                                 }) &&
             input.shape[0] == std::ssize(input.values)) {
    input.shape = {};  // The other inputs decide.
  }
  return input;
}

// A lone input needs no name.
auto FindInput(const std::vector<Port>& ports, absl::string_view name) {
  return name.empty() && ports.size() == 1
             ? ports.begin()
             : std::ranges::find(ports, name, &Port::name);
}

absl::Status BindPorts(const Graph& graph, absl::Span<const InputTensor> inputs,
                       BoundInputs& bound) {
  const std::vector<Port>& ports = graph.inputs();
  if (inputs.size() != ports.size()) {
    return Invalid("got %d inputs; send %s", inputs.size(),
                   PortsText(graph, ports));
  }
  bound.ports.assign(ports.size(), {});
  Leading agreed;
  bool agreed_by_shape = false;
  for (const InputTensor& input : inputs) {
    ASSIGN_OR_RETURN(const Port* port, InputNamed(graph, input.name));
    InputValues& values = bound.ports[port - ports.data()];
    if (!values.empty()) {
      return Invalid("input %s is given twice", Quote(port->name));
    }
    const Shape& row_shape = graph.shape(port->value);
    const InputTensor read = WithoutColumnAxis(input, row_shape, inputs);
    const auto own = LeadingAxes(read, row_shape);
    if (!own.ok()) return Within("input " + Quote(port->name), own.status());
    if (input.frames != nullptr) {
      const absl::Status range = CheckPixelRange(*input.frames, *port);
      if (!range.ok()) return Within("input " + Quote(port->name), range);
    }
    const bool shaped = !read.shape.empty();
    if (agreed.rows > 0 && (own->total() != agreed.total() ||
                            (shaped && agreed_by_shape && *own != agreed))) {
      return Invalid(
          "input %s has other leading axes (%d rows in all) than the inputs "
          "before it (%d)",
          Quote(port->name), own->total(), agreed.total());
    }
    if (!agreed_by_shape) agreed = *own;
    agreed_by_shape |= shaped;
    values = input.values;
    bound.integers[port - ports.data()] = input.integers;
  }
  bound.leading.clear();
  if (agreed.steps > 0) bound.leading.push_back(agreed.steps);
  bound.leading.push_back(agreed.rows);
  return absl::OkStatus();
}

absl::Status CheckQuaternions(const std::string& port, InputValues values) {
  // Twice what rounding to two decimals can do. At this error a humanoid's
  // targets are already off by about a degree.
  constexpr double kTolerance = 0.02;
  for (size_t at = 0; at < values.size(); at += 4) {
    double squares = 0;
    for (size_t i = at; i < at + 4; ++i)
      squares += double{values[i]} * values[i];
    if (std::abs(std::sqrt(squares) - 1) <= kTolerance) continue;
    return Invalid(
        "input %s has the length %g, but a quaternion has the length 1; send "
        "w, x, y and z, and check that the sensor has an orientation",
        Quote(port), std::sqrt(squares));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status BoundInputs::Bind(const ModelSnapshot& snapshot,
                               const Version& version,
                               absl::Span<const InputTensor> inputs) {
  absl::Status status = BindPorts(version.graph(), inputs, *this);
  if (status.ok()) return status;
  if (const int64_t ticks = version.interface().observation_history;
      ticks > 0) {
    status = Invalid(
        "%s; each input is a history of %d consecutive control ticks, which "
        "chunk_session keeps and sends; reset one whose episode began with "
        "another length",
        status.message(), ticks);
  }
  for (const InputTensor& input : inputs) {
    if (input.frames == nullptr || input.frames->version == version.number())
      continue;
    status = Invalid(
        "%s; the frames were decoded for version %d, so reset the session or "
        "name its version",
        status.message(), input.frames->version);
    break;
  }
  return Within(
      absl::StrFormat("model '%s' version %d", snapshot.name, version.number()),
      status);
}

absl::Status BoundInputs::CheckValues(const Version& version, int64_t first_row,
                                      int64_t rows) const {
  if (const std::optional<size_t> port = version.interface().quaternion) {
    RETURN_IF_ERROR(
        CheckQuaternions(version.graph().inputs()[*port].name,
                         ports[*port].subspan(4 * first_row, 4 * rows)));
  }
  for (size_t i = 0; i < ports.size(); ++i) {
    const PlannedPort& port = version.plan().inputs[i];
    const bool takes_any_byte = port.lowest <= 0 && port.highest >= UINT8_MAX;
    if (!port.whole || (ports[i].are_bytes() && takes_any_byte)) continue;
    const InputValues values =
        ports[i].subspan(first_row * port.size, rows * port.size);
    for (int64_t at = 0; at < rows * port.size; ++at) {
      const float x = values[at];
      if (std::abs(x) == kLargestWhole && !integers[i]) {
        return Invalid(
            "%s of input %s is the float %.0f, which may be a larger "
            "number that was rounded; send a smaller one, or send integers",
            ElementText(version.interface().inputs[i], at),
            Quote(version.graph().inputs()[i].name), x);
      }
      if (x >= port.lowest && x <= port.highest &&
          static_cast<float>(static_cast<int32_t>(x)) == x)
        continue;
      return Invalid(
          "%s of input %s is %g; send whole numbers from %.0f to %.0f",
          ElementText(version.interface().inputs[i], at),
          Quote(version.graph().inputs()[i].name), x, port.lowest,
          port.highest);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<const Port*> InputNamed(const Graph& graph,
                                       absl::string_view name) {
  const auto port = FindInput(graph.inputs(), name);
  if (port != graph.inputs().end()) return &*port;
  return Invalid("no input is named %s; send %s", Quote(name),
                 PortsText(graph, graph.inputs()));
}

absl::Status CheckPixelRange(const EncodedFrames& frames, const Port& port) {
  if (port.type == ElementType::kUint8) {
    if (frames.format.keeps_samples()) return absl::OkStatus();
    return Invalid("it takes pixels as uint8, from 0 to 255; give no range");
  }
  if (frames.range_is_stated) return absl::OkStatus();
  return Invalid(
      "it takes %s, so the range of its pixels is unknown; give the frames the "
      "range that the policy was trained on, such as 0 to 1 or 0 to 255",
      ElementTypeName(port.type));
}

bool RestrictsValues(const Version& version) {
  return version.interface().quaternion ||
         std::ranges::any_of(version.plan().inputs, &PlannedPort::whole);
}

std::string PortsText(const Graph& graph, const std::vector<Port>& ports) {
  return absl::StrJoin(ports, ", ", [&](std::string* text, const Port& port) {
    absl::StrAppendFormat(text, "%s %s", Quote(port.name),
                          ShapeText(graph.shape(port.value)));
  });
}

absl::Status CheckOutputNames(const Version& version,
                              absl::Span<const absl::string_view> names) {
  const Graph& graph = version.graph();
  for (const absl::string_view name : names) {
    if (std::ranges::count(graph.outputs(), name, &Port::name) > 0) continue;
    return Invalid("no output is named %s; version %d has %s", Quote(name),
                   version.number(), PortsText(graph, graph.outputs()));
  }
  return absl::OkStatus();
}

absl::Status NonFiniteInput(const Version& version, const InputTensor& input,
                            int64_t index,
                            absl::Span<const absl::string_view> joints) {
  const std::vector<Port>& ports = version.graph().inputs();
  const auto port = FindInput(ports, input.name);
  ElementNames names;
  if (port != ports.end())
    names = InOrderOf(joints, version.interface().inputs[port - ports.begin()]);
  return Invalid(
      "%s of %s is %g; send finite numbers", ElementText(names, index),
      input.name.empty() ? "the input" : "input " + Quote(input.name),
      input.values[index]);
}

absl::Status CheckReplySize(int64_t rows, int64_t floats) {
  const int64_t most = kMaxReplyBytes / int64_t{sizeof(float)} / floats;
  if (rows <= most) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the reply for %d rows would pass the limit of %s; send at most %d", rows,
      FormatBytes(kMaxReplyBytes), most));
}

}  // namespace reflexd
