#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "core/cuda/program.h"
#include "core/ops/primitives.h"

namespace reflexd::cuda {

// softmax(scale q k^T) v, for q [heads, queries, width] and for k and v
// [heads, keys, width].
struct AttentionShape {
  int heads = 1;
  int queries = 1;
  int keys = 1;
  int width = 1;
  float scale = 1;

  auto operator<=>(const AttentionShape&) const = default;
};

// Writes the instructions for primitives. Serving and the engine share it.
class Assembler {
 public:
  using Operands = absl::Span<const Operand>;

  explicit Assembler(const Target& target) : program_{target} {}

  Operand NewValue(int64_t size);
  Operand NewConstant(const Constant& constant);

  // SumRows and DenseWeightGradient are for a program that runs on one row, so
  // their lines must be those of all rows. Batch norm has no instructions.
  absl::Status Add(const ops::Primitive& primitive, Operands in, Operands out);
  // Rounds q, k and v to bf16, for cuDNN's fused kernel.
  void AddAttention(const AttentionShape& shape, Operands in, const Operand& y);
  // Fails the rows in which x is NaN or beyond +-limit.
  void RequireWithin(const Operand& x, float limit);

  // The instructions between these two calls run `turns` times.
  void BeginLoop() { loop_start_ = program_.instructions.size(); }
  void EndLoop(int64_t turns);

  // Spreads `op` over the grid if it is too much for one block. `terms` is the
  // work in one of its items.
  void Append(Instruction op, int64_t terms = 1);

  absl::StatusOr<Program> Finish() &&;

 private:
  // In assembler.cc.
  void Emit(const ops::Map& op, Operands in, Operands out);
  void Emit(const ops::Rearrange& op, Operands in, Operands out);
  void Emit(const ops::Lookup& op, Operands in, Operands out);
  void Emit(const ops::LookupGradient& op, Operands in, Operands out);
  void Emit(const ops::Collect& op, Operands in, Operands out);
  void Emit(const ops::Gates& op, Operands in, Operands out);
  void Emit(const ops::GatesGradient& op, Operands in, Operands out);
  void Emit(const ops::Cell& op, Operands in, Operands out);
  void Emit(const ops::Noise& op, Operands in, Operands out);
  Walk WalkOf(const Shape& extents, absl::Span<const Shape> strides);
  void Fill(const Operand& y, float value);
  // A value of `size` floats that holds the shared `x` in every row.
  Operand Batched(const Operand& x, int64_t size);

  // In assemble_sums.cc.
  void Emit(const ops::Dense& op, Operands in, Operands out);
  void Emit(const ops::DenseWeightGradient& op, Operands in, Operands out);
  void Emit(const ops::MatMul& op, Operands in, Operands out);
  void Emit(const ops::Reduce& op, Operands in, Operands out);
  void Emit(const ops::SumRows& op, Operands in, Operands out);
  void Emit(const ops::Softmax& op, Operands in, Operands out);
  void Emit(const ops::LayerNorm& op, Operands in, Operands out);
  void Emit(const ops::LayerNormGradient& op, Operands in, Operands out);
  void LibraryDense(Instruction product);
  // Appends a kSum or a kExtreme, in stages if its lines are long.
  void Reduction(Instruction op);
  Operand Narrow(const Operand& x, int depth, int width, DataType type);
  class WideLines;

  // In assemble_windows.cc.
  void Emit(const ops::Convolution& op, Operands in, Operands out);
  void Emit(const ops::ConvolutionInputGradient& op, Operands in, Operands out);
  void Emit(const ops::ConvolutionWeightGradient& op, Operands in,
            Operands out);
  void Emit(const ops::Pool& op, Operands in, Operands out);
  void Emit(const ops::PoolGradient& op, Operands in, Operands out);
  // Makes the padding even, as cuDNN's is, by copying `x` into a border.
  Operand EvenOut(Windows& windows, const Operand& x);

  template <typename Other>
  void Emit(const Other& /*op*/, Operands /*in*/, Operands /*out*/) {
    Refuse("it has an operation that only training can run");
  }

  bool fused() const { return program_.target.kernel == Kernel::kFused; }
  // Whether there are rows to fail, and the weights are the plan's.
  bool serving() const { return program_.target.kernel != Kernel::kSpread; }
  bool IsLarge(int64_t work) const;
  // The constant `weights` once more, in another layout.
  Operand Packed(const Operand& weights, Constant::Layout layout, int width,
                 int group);
  // `value`, unless it is too large for the kernels' indices.
  int Int(int64_t value);
  void Refuse(absl::string_view why);

  Program program_;
  absl::Status refusal_;
  std::vector<int64_t> sizes_;  // Of each value, for one row.
  std::map<std::tuple<int, Constant::Layout, int, int>, Operand> packed_;
  std::vector<Instruction> checks_;
  std::optional<size_t> loop_start_;
  int64_t repeated_launches_ = 0;
};

}  // namespace reflexd::cuda
