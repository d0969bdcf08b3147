#include "client/mcap/recording_file.h"

#include <google/protobuf/dynamic_message.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/mcap/mcap_writer.h"
#include "core/base/status.h"
#include "core/base/text.h"

namespace reflexd::mcap {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using reflex::v1::PortInfo;

// A recording's arrays. Reading what is not there gives 0 and sets `status`.
class Columns {
 public:
  Columns(const Ports& ports,
          const std::map<std::string, arrays::RawArray>& arrays)
      : ports_(ports), arrays_(arrays) {}

  // A port keeps its name, so any other array may have a suffix.
  std::string NameOf(std::string array) const {
    while (std::ranges::count(ports_.inputs, array, &PortInfo::name) > 0 ||
           std::ranges::count(ports_.outputs, array, &PortInfo::name) > 0)
      array += '_';
    return array;
  }

  absl::string_view Bytes(const std::string& name) const {
    const auto found = arrays_.find(name);
    return found == arrays_.end() ? absl::string_view() : found->second.bytes;
  }

  template <typename T>
  void Read(const std::string& name, int64_t row, absl::Span<T> values) {
    const absl::string_view bytes = Bytes(name);
    const size_t size = values.size() * sizeof(T);
    if (row < 0 || std::cmp_greater_equal(row, bytes.size() / size)) {
      status_.Update(absl::DataLossError(
          absl::StrCat("the server sent too little of array ", Quote(name))));
      return;
    }
    std::memcpy(values.data(), bytes.data() + row * size, size);
  }

  // Of an array that is no port's.
  template <typename T>
  T At(const std::string& array, int64_t row) {
    T value{};
    Read(NameOf(array), row, absl::MakeSpan(&value, 1));
    return value;
  }

  const absl::Status& status() const { return status_; }

 private:
  const Ports& ports_;
  const std::map<std::string, arrays::RawArray>& arrays_;
  absl::Status status_;
};

void SetPort(const PortInfo& port, Columns& columns, const std::string& array,
             int64_t row, const FieldDescriptor* field, Message& message) {
  std::vector<float> values(std::accumulate(
      port.shape().begin(), port.shape().end(), int64_t{1}, std::multiplies()));
  columns.Read(array, row, absl::MakeSpan(values));
  const google::protobuf::Reflection& fields = *message.GetReflection();
  if (field->message_type() == nullptr) {
    for (const float value : values) fields.AddFloat(&message, field, value);
    return;
  }
  const int names = field->message_type()->field_count();
  for (size_t first = 0; first + names <= values.size(); first += names) {
    Message* named = field->is_repeated()
                         ? fields.AddMessage(&message, field)
                         : fields.MutableMessage(&message, field);
    for (int i = 0; i < names; ++i) {
      named->GetReflection()->SetFloat(named, field->message_type()->field(i),
                                       values[first + i]);
    }
  }
}

void FillStep(const Ports& ports, Columns& columns, int64_t row,
              const std::string& session, Message& step) {
  const google::protobuf::Reflection& fields = *step.GetReflection();
  const auto field = [&](const char* name) {
    return step.GetDescriptor()->FindFieldByName(name);
  };
  const auto set_flag = [&](const char* name) {
    fields.SetBool(&step, field(name), columns.At<uint8_t>(name, row) != 0);
  };
  const auto set_ports = [&](const char* name, const std::vector<PortInfo>& all,
                             const std::string& prefix, int64_t at) {
    Message& group = *fields.MutableMessage(&step, field(name));
    for (int i = 0; i < std::ssize(all); ++i) {
      SetPort(all[i], columns,
              prefix.empty() ? all[i].name()
                             : columns.NameOf(prefix + all[i].name()),
              at, group.GetDescriptor()->field(i), group);
    }
  };

  fields.SetString(&step, field("session"), session);
  for (const char* name : {"step", "version", "revision", "clamped"})
    fields.SetInt64(&step, field(name), columns.At<int64_t>(name, row));
  set_flag("started");
  set_flag("gap");
  set_ports("inputs", ports.inputs, "", row);
  set_ports("outputs", ports.outputs, "", row);
  SetPort(*std::ranges::find_if(ports.outputs, &PortInfo::is_action), columns,
          columns.NameOf("executed"), row, field("executed"), step);
  // A viewer would plot a reward of 0 that nobody reported.
  if (columns.At<uint8_t>("reported", row) == 0) return;
  fields.SetFloat(&step, field("reward"), columns.At<float>("reward", row));
  set_flag("terminated");
  set_flag("truncated");
  if (const auto index = columns.At<int64_t>("final_index", row); index >= 0)
    set_ports("final_observation", ports.inputs, "final_", index);
}

// Viewers read a topic as a path, so an id must not add to that.
std::string TopicOf(const std::string& session) {
  std::string topic = "/steps/";
  for (const char c : session) {
    if (absl::ascii_isalnum(c) || c == '_' || c == '-') {
      topic += c;
    } else {
      absl::StrAppendFormat(&topic, "%%%02X", static_cast<uint8_t>(c));
    }
  }
  return topic;
}

// The names and shapes that the schema could not keep.
void DescribePorts(const std::vector<PortInfo>& ports,
                   const FieldDescriptor& group, Writer& writer) {
  for (int i = 0; i < std::ssize(ports); ++i) {
    writer.AddMetadata(
        absl::StrCat(group.name(), ".", group.message_type()->field(i)->name()),
        {{"port", ports[i].name()},
         {"shape", absl::StrJoin(ports[i].shape(), ",")},
         {"elements", absl::StrJoin(ports[i].element_names(), "\n")}});
  }
}

struct TimedRow {
  uint64_t time;  // Unix nanoseconds.
  int64_t row;
  int64_t session;
};

std::vector<TimedRow> RowsByTime(Columns& columns, size_t sessions) {
  std::vector<TimedRow> rows;
  const int64_t count = std::ssize(columns.Bytes(columns.NameOf("session"))) /
                        int64_t{sizeof(int64_t)};
  for (int64_t row = 0; row < count; ++row) {
    const auto session = columns.At<int64_t>("session", row);
    if (session < 0 || std::cmp_greater_equal(session, sessions)) continue;
    const auto microseconds = static_cast<uint64_t>(
        std::llround(columns.At<double>("time", row) * 1e6));
    rows.push_back({1000 * microseconds, row, session});
  }
  std::ranges::stable_sort(rows, {}, &TimedRow::time);
  return rows;
}

}  // namespace

absl::StatusOr<std::string> WriteRecording(
    const Ports& ports, const std::map<std::string, arrays::RawArray>& arrays,
    const std::vector<std::string>& sessions) {
  if (std::ranges::count_if(ports.outputs, &PortInfo::is_action) != 1) {
    return absl::FailedPreconditionError(
        "this server's recordings have no times, which MCAP needs; upgrade it, "
        "or save an .npz");
  }
  if (sessions.size() > Writer::kMaxChannels) {
    return Invalid(
        "an MCAP file holds %d sessions, and this recording has %d; select "
        "fewer, or save an .npz",
        Writer::kMaxChannels, sessions.size());
  }
  google::protobuf::FileDescriptorSet schema;
  *schema.add_file() = StepSchema(ports);
  google::protobuf::DescriptorPool pool;
  if (pool.BuildFile(schema.file(0)) == nullptr)
    return absl::InternalError("cannot make a schema for these ports");
  const auto* type = pool.FindMessageTypeByName(kStepType);
  google::protobuf::DynamicMessageFactory factory;
  const std::unique_ptr<Message> step(factory.GetPrototype(type)->New());

  Writer writer(kStepType, schema.SerializeAsString());
  DescribePorts(ports.inputs, *type->FindFieldByName("inputs"), writer);
  DescribePorts(ports.outputs, *type->FindFieldByName("outputs"), writer);
  for (const std::string& session : sessions)
    writer.AddChannel(TopicOf(session), {{"session", session}});
  Columns columns(ports, arrays);
  for (const auto& [time, row, session] :
       RowsByTime(columns, sessions.size())) {
    step->Clear();
    FillStep(ports, columns, row, sessions[session], *step);
    RETURN_IF_ERROR(columns.status());
    writer.AddMessage(session, time, step->SerializeAsString());
  }
  return std::move(writer).Finish();
}

}  // namespace reflexd::mcap
