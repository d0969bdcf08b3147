// The frame of an ONNX model: its ports, its states and its metadata.

#include <algorithm>
#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/exports/onnx_builder.h"
#include "core/exports/writers.h"
#include "core/graph/builder.h"
#include "core/onnx/element_types.h"
#include "core/plan/fusion.h"
#include "core/plan/lower.h"

namespace reflexd::exports {
namespace {

// The oldest that has LayerNormalization.
constexpr int64_t kOnnxOpset = 17;
constexpr int64_t kOnnxIrVersion = 8;
constexpr int64_t kMaxOnnxBytes = (int64_t{1} << 31) - 1;  // Protobuf's limit.

onnx::TensorProto::DataType OnnxType(ElementType type) {
  return static_cast<onnx::TensorProto::DataType>(OnnxCodeOf(type));
}

void Declare(const std::string& name, const Shape& shape, ElementType type,
             onnx::ValueInfoProto& port) {
  port.set_name(name);
  auto& tensor = *port.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(OnnxType(type));
  tensor.mutable_shape()->add_dim()->set_dim_param("batch");
  for (const int64_t length : shape) {
    tensor.mutable_shape()->add_dim()->set_dim_value(length);
  }
}

bool IsZero(const Tensor& tensor) {
  return std::ranges::count(tensor.values, 0.0F) == std::ssize(tensor.values);
}

// Whether the import would cut more than "_in" and "_out" from its two ports.
bool ConfusesPairing(absl::string_view stem) {
  return std::ranges::any_of(std::array{"in_", "out_", "next_", "new_"},
                             [&](const char* start) {
                               return absl::StartsWith(absl::StrCat(stem, "_"),
                                                       start);
                             }) ||
         std::ranges::any_of(
             std::array{"_ins", "_outs", "_next", "_new"},
             [&](const char* end) { return absl::EndsWith(stem, end); });
}

class ModelWriter {
 public:
  ModelWriter(const Graph& graph, const ops::Program& program)
      : graph_(graph),
        program_(program),
        normalizers_(Normalizers::Of(graph)),
        proto_(*model_.mutable_graph()),
        b_(program, normalizers_, proto_) {}

  absl::StatusOr<Exported> Write(const std::string& name) && {
    NamePorts();
    AddInputs();
    for (const ops::Op& op : program_.ops) RETURN_IF_ERROR(AddOnnxOp(op, b_));
    AddOutputs();
    model_.set_ir_version(kOnnxIrVersion);
    model_.set_producer_name("reflexd");
    model_.add_opset_import()->set_version(kOnnxOpset);
    proto_.set_name(name.empty() ? "model" : Printable(name));
    for (const auto& [key, text] : graph_.metadata()) {
      auto& entry = *model_.add_metadata_props();
      entry.set_key(key);
      entry.set_value(text);
    }
    if (model_.ByteSizeLong() > kMaxOnnxBytes) {
      return absl::FailedPreconditionError(
          "an ONNX file cannot hold more than 2 GiB; use the native format");
    }
    return Exported{model_.SerializeAsString(), std::move(notices_)};
  }

 private:
  void NamePorts() {
    for (const Port& port : graph_.inputs()) b_.Reserve(port.name);
    for (const Port& port : graph_.outputs()) {
      outputs_.push_back(b_.Reserve(port.name) ? port.name : "");
    }
    for (size_t i = 0; i < outputs_.size(); ++i) {
      if (!outputs_[i].empty()) continue;
      outputs_[i] = graph_.outputs()[i].name + "_output";
      while (!b_.Reserve(outputs_[i])) outputs_[i] += '_';
      notices_.push_back(
          absl::StrFormat("Output %s is named %s, since an input has its name.",
                          Quote(graph_.outputs()[i].name), Quote(outputs_[i])));
    }
    int spare = 0;
    for (const State& state : graph_.states()) {
      std::string stem(
          absl::StripSuffix(graph_.values()[state.current].name, "_in"));
      while (stem.size() > kMaxNameBytes - 4 || ConfusesPairing(stem) ||
             !b_.Reserve(stem) || !b_.Reserve(stem + "_in") ||
             !b_.Reserve(stem + "_out")) {
        stem = absl::StrCat("state_", spare++);
      }
      states_.push_back(std::move(stem));
    }
  }

  // ONNX records no first value, so a state is held as its difference from
  // that, and starts at zero like everyone's.
  std::string Shifted(const char* type, const std::string& x,
                      const Tensor& initial) {
    if (IsZero(initial)) return x;
    return b_.Add(type, {x, b_.Floats(initial.values, initial.shape)});
  }

  void AddInputs() {
    b_.set_scope("inputs");
    for (size_t i = 0; i < graph_.inputs().size(); ++i) {
      const auto& [name, value, type] = graph_.inputs()[i];
      Declare(name, graph_.shape(value), type, *proto_.add_input());
      b_.Set(program_.inputs[i], {type == ElementType::kFloat32
                                      ? name
                                      : b_.Cast(name, onnx::TensorProto::FLOAT),
                                  graph_.shape(value)});
    }
    for (size_t i = 0; i < states_.size(); ++i) {
      const Tensor& initial = *graph_.states()[i].initial;
      const std::string name = states_[i] + "_in";
      Declare(name, initial.shape, ElementType::kFloat32, *proto_.add_input());
      b_.Set(program_.states[i].current,
             {Shifted("Add", name, initial), initial.shape});
      if (IsZero(initial)) continue;
      notices_.push_back(absl::StrFormat(
          "Input %s is the state's difference from its initial value, so it "
          "too starts at zero.",
          Quote(name)));
    }
  }

  void AddOutputs() {
    b_.set_scope("outputs");
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const Port& port = graph_.outputs()[i];
      const Shape& shape = graph_.shape(port.value);
      const std::string y = b_.EveryRow(b_.Get(program_.outputs[i], shape));
      port.type == ElementType::kFloat32
          ? b_.Add("Identity", {y}, {}, outputs_[i])
          : b_.Cast(y, OnnxType(port.type), outputs_[i]);
      Declare(outputs_[i], shape, port.type, *proto_.add_output());
    }
    for (size_t i = 0; i < states_.size(); ++i) {
      const Tensor& initial = *graph_.states()[i].initial;
      const std::string name = states_[i] + "_out";
      const std::string next =
          b_.EveryRow(b_.Get(program_.states[i].next, initial.shape));
      b_.Add("Identity", {Shifted("Sub", next, initial)}, {}, name);
      Declare(name, initial.shape, ElementType::kFloat32, *proto_.add_output());
    }
  }

  const Graph& graph_;
  const ops::Program& program_;
  const Normalizers normalizers_;
  onnx::ModelProto model_;
  onnx::GraphProto& proto_;
  OnnxBuilder b_;
  std::vector<std::string> outputs_;
  std::vector<std::string> states_;  // Without "_in" and "_out".
  std::vector<std::string> notices_;
};

}  // namespace

absl::StatusOr<Exported> WriteOnnx(const Graph& graph,
                                   const std::string& name) {
  // Not fused, so that the weights are the model's own.
  ASSIGN_OR_RETURN(Lowered lowered, LowerGraph(graph));
  lowered.program.guards.clear();  // A runtime checks its own indices.
  DropUnusedOps(lowered.program);
  return ModelWriter(graph, lowered.program).Write(name);
}

}  // namespace reflexd::exports
