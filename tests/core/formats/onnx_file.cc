#include "tests/core/formats/onnx_file.h"

#include <archive.h>
#include <archive_entry.h>
#include <onnx/defs/parser.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <vector>

namespace reflexd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

onnx::ModelProto ModelOf(const std::string& bytes) {
  onnx::ModelProto model;
  if (!model.ParseFromString(bytes)) throw std::invalid_argument("not ONNX");
  return model;
}

// A field that is set, or an entry of a repeated one.
struct Spot {
  Message* message;
  const FieldDescriptor* field;
  int index;  // Negative unless it is repeated.

  const google::protobuf::Reflection& access() const {
    return *message->GetReflection();
  }
  std::string text() const {
    return index < 0 ? access().GetString(*message, field)
                     : access().GetRepeatedString(*message, field, index);
  }
};

void AddSpots(Message& message, std::vector<Spot>& spots) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const bool repeated = field->is_repeated();
    const int count = repeated ? access.FieldSize(message, field) : 1;
    for (int i = 0; i < count; ++i) {
      spots.push_back({&message, field, repeated ? i : -1});
      if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) continue;
      AddSpots(repeated ? *access.MutableRepeatedMessage(&message, field, i)
                        : *access.MutableMessage(&message, field),
               spots);
    }
  }
}

int64_t AwkwardInteger(Random& random) {
  constexpr int64_t kLarge[] = {1000,
                                1 << 16,
                                int64_t{1} << 31,
                                int64_t{1} << 32,
                                int64_t{1} << 62,
                                std::numeric_limits<int64_t>::max()};
  if (random.Below(3) > 0) return random.Below(12) - 3;
  const int64_t large = kLarge[random.Below(std::ssize(kLarge))];
  return random.Below(3) > 0 ? large : -large - 1;
}

// Another text of the same field, or a tensor's bytes with one integer changed.
std::string OtherText(const Spot& spot, const std::vector<Spot>& spots,
                      Random& random) {
  std::string text = spot.text();
  if (spot.field->name() == "raw_data" && text.size() >= sizeof(int64_t)) {
    const int64_t number = AwkwardInteger(random);
    std::memcpy(&text[8 * random.Below(std::ssize(text) / 8)], &number, 8);
    return text;
  }
  while (true) {
    const Spot& other = spots[random.Below(std::ssize(spots))];
    if (other.field == spot.field) return other.text();
  }
}

void Change(const Spot& spot, const std::vector<Spot>& spots, Random& random) {
  const auto& [message, field, index] = spot;
  const google::protobuf::Reflection& access = spot.access();
  const bool single = index < 0;
  const int64_t number = AwkwardInteger(random);
  const auto type = field->cpp_type();
  if (type == FieldDescriptor::CPPTYPE_MESSAGE || random.Below(8) == 0) {
    if (single) return access.ClearField(message, field);
    access.SwapElements(message, field, index,
                        access.FieldSize(*message, field) - 1);
    if (random.Below(2) == 0) access.RemoveLast(message, field);
  } else if (type == FieldDescriptor::CPPTYPE_INT64) {
    single ? access.SetInt64(message, field, number)
           : access.SetRepeatedInt64(message, field, index, number);
  } else if (type == FieldDescriptor::CPPTYPE_INT32 && single) {
    access.SetInt32(message, field, static_cast<int32_t>(random.Below(18)));
  } else if (type == FieldDescriptor::CPPTYPE_FLOAT && single) {
    constexpr float kAwkward[] = {0, -1, 1e38F, 1e-42F, INFINITY, NAN};
    access.SetFloat(message, field,
                    kAwkward[random.Below(std::ssize(kAwkward))]);
  } else if (type == FieldDescriptor::CPPTYPE_STRING) {
    const std::string text = OtherText(spot, spots, random);
    single ? access.SetString(message, field, text)
           : access.SetRepeatedString(message, field, index, text);
  }
}

la_ssize_t AppendToString(archive* /*writer*/, void* bytes, const void* data,
                          size_t size) {
  static_cast<std::string*>(bytes)->append(static_cast<const char*>(data),
                                           size);
  return static_cast<la_ssize_t>(size);
}

}  // namespace

std::string OnnxFile(const std::string& graph, int opset,
                     const std::map<std::string, std::string>& metadata) {
  const std::string text =
      "<ir_version: 8, opset_import: [\"\" : " + std::to_string(opset) +
      "]> policy " + graph;
  onnx::ModelProto model;
  const auto status = onnx::OnnxParser::Parse(model, text.c_str());
  if (!status.IsOK()) throw std::invalid_argument(status.ErrorMessage());
  for (const auto& [key, value] : metadata) {
    onnx::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  return model.SerializeAsString();
}

std::string WithExternalData(const std::string& model,
                             const std::map<std::string, std::string>& keys) {
  onnx::ModelProto proto = ModelOf(model);
  onnx::TensorProto& tensor = *proto.mutable_graph()->mutable_initializer(0);
  tensor.clear_float_data();
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  for (const auto& [key, value] : keys) {
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
  return proto.SerializeAsString();
}

std::string MutateOnnx(const std::string& model, Random& random) {
  onnx::ModelProto proto = ModelOf(model);
  for (int64_t left = 1 + random.Below(2); left > 0; --left) {
    std::vector<Spot> spots;
    AddSpots(proto, spots);
    // Renaming a result or dropping a node mostly ends the import at once.
    const auto dull = [](const Spot& spot) {
      return spot.field->name() == "name" || spot.field->name() == "output" ||
             spot.field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE;
    };
    const Spot* spot = nullptr;
    for (int tries = 0; tries < 4 && (!spot || dull(*spot)); ++tries) {
      spot = &spots[random.Below(std::ssize(spots))];
    }
    Change(*spot, spots, random);
  }
  return proto.SerializeAsString();
}

std::string Pack(Packing packing,
                 const std::map<std::string, std::string>& files) {
  std::string bytes;
  archive* writer = archive_write_new();
  packing == Packing::kZip ? archive_write_set_format_zip(writer)
                           : archive_write_set_format_pax(writer);
  if (packing == Packing::kTarGz) archive_write_add_filter_gzip(writer);
  archive_write_set_bytes_in_last_block(writer, 1);
  archive_write_open(writer, &bytes, nullptr, AppendToString, nullptr);
  for (const auto& [path, contents] : files) {
    archive_entry* entry = archive_entry_new();
    archive_entry_set_pathname(entry, path.c_str());
    archive_entry_set_mode(entry, AE_IFREG | 0644);
    archive_entry_set_size(entry, std::ssize(contents));
    archive_write_header(writer, entry);
    archive_write_data(writer, contents.data(), contents.size());
    archive_entry_free(entry);
  }
  archive_write_free(writer);
  return bytes;
}

}  // namespace reflexd
