#pragma once

#include <onnx/onnx_pb.h>

#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "core/plan/plan.h"

namespace reflexd::exports {

// A tensor of the ONNX graph: an axis of rows, and then `shape`.
struct Rows {
  std::string name;
  Shape shape;
  // If not, it depends on no input, and its one row stands for all.
  bool batched = true;
};

// Adds nodes to an ONNX graph, and knows the tensor of each of a program's
// buffers. Tensors are passed by name.
class OnnxBuilder {
 public:
  using Attributes = std::map<std::string, std::variant<int64_t, float, Shape>>;

  OnnxBuilder(const ops::Program& program, const Normalizers& normalizers,
              onnx::GraphProto& graph)
      : program_(program), normalizers_(normalizers), graph_(graph) {}

  // Keeps a name from new tensors. False if it was taken.
  bool Reserve(const std::string& name) { return names_.insert(name).second; }
  // What new tensors are named after.
  void set_scope(std::string scope) { scope_ = std::move(scope); }

  // Returns the node's output, which gets a new name if `output` is empty.
  std::string Add(const char* type, const std::vector<std::string>& inputs,
                  const Attributes& attributes = {}, std::string output = "");
  std::string Cast(const std::string& x, onnx::TensorProto::DataType type,
                   std::string output = "");
  std::string Slice(const std::string& x, int64_t axis, int64_t start,
                    int64_t count, int64_t step = 1);
  std::string Reshape(const std::string& x, const Shape& shape);

  std::string Floats(absl::Span<const float> values, const Shape& shape);
  std::string Scalar(double value);
  std::string Integers(const Shape& values);
  std::string Integers(const Shape& values, const Shape& shape);

  const ops::Buffer& buffer(ops::BufferId id) const {
    return program_.buffers[id];
  }
  void Set(ops::BufferId id, Rows rows) { rows_[id] = std::move(rows); }
  // A buffer that is not shared, in the shape that it was made in.
  const Rows& Get(ops::BufferId id) const { return rows_.at(id); }
  // Any buffer, in a shape of the same size.
  Rows Get(ops::BufferId id, const Shape& shape);
  // These two are for a shared buffer. Its tensor has no axis of rows.
  absl::Span<const float> Values(ops::BufferId id) const;
  std::string Shared(ops::BufferId id, const Shape& shape);
  // The name of a convolution's weights in ONNX's order. Empty until it is set.
  std::string& Filters(ops::BufferId id) { return filters_[id]; }

  // `x` with a row for each of the first input's.
  std::string EveryRow(const Rows& x);

  // Takes room for a table of indices. False if that is too many.
  bool TakeTableRoom(int64_t entries) { return (table_room_ -= entries) >= 0; }

 private:
  std::string NewName(absl::string_view kind);
  std::string Initializer(onnx::TensorProto::DataType type, const Shape& shape,
                          const void* data, size_t size);

  const ops::Program& program_;
  const Normalizers& normalizers_;
  onnx::GraphProto& graph_;
  std::set<std::string> names_;
  std::string scope_;
  std::map<ops::BufferId, Rows> rows_;
  std::map<ops::BufferId, std::pair<std::string, Shape>> shared_;
  std::map<ops::BufferId, std::string> filters_;
  std::map<Shape, std::string> lists_;
  int64_t table_room_ = int64_t{1} << 20;
};

// `shape` after a first axis.
Shape After(int64_t first, Shape shape);

// Adds the nodes of an op, and sets its results.
absl::Status AddOnnxOp(const ops::Op& op, OnnxBuilder& builder);

// For AddOnnxOp. The second fails with why it cannot be written.
Rows OnnxConvolution(const ops::Convolution& convolution, const ops::Op& op,
                     OnnxBuilder& builder);
absl::StatusOr<Rows> OnnxPool(ops::Pool pool, const ops::Op& op,
                              OnnxBuilder& builder);

}  // namespace reflexd::exports
