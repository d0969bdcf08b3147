#include "client/mcap/step_schema.h"

#include <functional>
#include <numeric>
#include <set>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace reflexd::mcap {
namespace {

using google::protobuf::DescriptorProto;
using google::protobuf::FileDescriptorProto;
using Field = google::protobuf::FieldDescriptorProto;

// Protobuf reserves the field numbers from 19,000 on.
constexpr int kMostNamedElements = 18'999;

// Adds fields to a message, under names that Protobuf accepts.
class MessageBuilder {
 public:
  MessageBuilder(FileDescriptorProto& file, const std::string& name)
      : message_(*file.add_message_type()) {
    message_.set_name(name);
  }

  Field& Add(const std::string& name, Field::Type type) {
    Field& field = *message_.add_field();
    field.set_name(FreeName(name));
    field.set_number(message_.field_size());
    field.set_label(Field::LABEL_OPTIONAL);
    field.set_type(type);
    return field;
  }

  Field& AddMessage(const std::string& name, const std::string& type) {
    Field& field = Add(name, Field::TYPE_MESSAGE);
    field.set_type_name(".reflexd.recording." + type);
    return field;
  }

 private:
  // Names that differ only in case or underscores would clash in JSON.
  std::string FreeName(std::string name) {
    for (char& c : name) c = absl::ascii_isalnum(c) ? c : '_';
    if (name.empty() || absl::ascii_isdigit(name[0])) name.insert(0, "_");
    std::string free = name;
    for (int copy = 2; !taken_
                            .insert(absl::AsciiStrToLower(
                                absl::StrReplaceAll(free, {{"_", ""}})))
                            .second;
         ++copy) {
      free = absl::StrCat(name, "_", copy);
    }
    return free;
  }

  DescriptorProto& message_;
  std::set<std::string> taken_;
};

// Its values go by name if they have names, and are otherwise a flat list.
void AddPortField(FileDescriptorProto& file, MessageBuilder& message,
                  const reflex::v1::PortInfo& port, const std::string& type) {
  const int names = port.element_names_size();
  if (names == 0 || names > kMostNamedElements) {
    Field& field = message.Add(port.name(), Field::TYPE_FLOAT);
    field.set_label(Field::LABEL_REPEATED);
    field.mutable_options()->set_packed(true);
    return;
  }
  MessageBuilder elements(file, type);
  for (const std::string& name : port.element_names())
    elements.Add(name, Field::TYPE_FLOAT);
  Field& field = message.AddMessage(port.name(), type);
  if (std::accumulate(port.shape().begin(), port.shape().end(), int64_t{1},
                      std::multiplies()) > names)
    field.set_label(Field::LABEL_REPEATED);
}

}  // namespace

FileDescriptorProto StepSchema(const Ports& ports) {
  FileDescriptorProto file;
  file.set_name("reflexd/recording.proto");
  file.set_package("reflexd.recording");
  MessageBuilder step(file, "Step");
  step.Add("session", Field::TYPE_STRING);
  for (const char* name : {"step", "version", "revision", "clamped"})
    step.Add(name, Field::TYPE_INT64);
  for (const char* name : {"started", "gap", "terminated", "truncated"})
    step.Add(name, Field::TYPE_BOOL);
  step.Add("reward", Field::TYPE_FLOAT);
  step.AddMessage("inputs", "Inputs");
  step.AddMessage("outputs", "Outputs");
  step.AddMessage("final_observation", "Inputs");

  MessageBuilder inputs(file, "Inputs");
  for (size_t i = 0; i < ports.inputs.size(); ++i)
    AddPortField(file, inputs, ports.inputs[i], absl::StrCat("Input", i));
  MessageBuilder outputs(file, "Outputs");
  for (size_t i = 0; i < ports.outputs.size(); ++i) {
    reflex::v1::PortInfo port = ports.outputs[i];
    AddPortField(file, outputs, port, absl::StrCat("Output", i));
    port.set_name("executed");
    if (port.is_action()) AddPortField(file, step, port, "Executed");
  }
  return file;
}

}  // namespace reflexd::mcap
