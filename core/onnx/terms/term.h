#pragma once

// What the importer works on between the file and the layers: an expression
// over a few primitives, with static shapes in the file's own layout.

#include <compare>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/graph/tensor.h"

namespace reflexd::onnx_import {

// Operators are written as nested expressions, any step of which may find that
// the file is wrong. So within this folder an error is thrown, and the
// functions of import.h return it as a status.
class Refusal : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void Refuse(const absl::FormatSpec<Args...>& format,
                         const Args&... args) {
  throw Refusal(absl::StrFormat(format, args...));
}

// Bounds the memory and the time that a file can ask for. Spend comes before
// the allocation or the loop.
class Budget {
 public:
  explicit Budget(int64_t file_bytes);
  void SpendBytes(int64_t bytes);
  void SpendWork(int64_t operations);
  // For a caller that frees all that it has made since it copied `earlier`.
  void ReturnBytesSince(const Budget& earlier) { bytes_ = earlier.bytes_; }

 private:
  int64_t byte_limit_;
  int64_t work_limit_;
  int64_t bytes_ = 0;
  int64_t work_ = 0;
};

using Ints = std::vector<int64_t>;

// kFloat stands for every width.
enum class Type {
  kFloat,
  kBool,
  kUint2,
  kInt2,
  kUint4,
  kInt4,
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64
};

// Both ends are included, and may be infinite.
struct Interval {
  double lowest = 0;
  double highest = 0;

  bool Within(const Interval& other) const {
    return lowest >= other.lowest && highest <= other.highest;
  }
};

int BitsOf(Type type);
Interval RangeOf(Type type);
// The number of an integer type that has the low bits of `number`.
int64_t Wrapped(int64_t number, Type type);

// A constant's numbers: `floats` for kFloat, and otherwise `ints`. A kUint64
// of 2^63 or more is negative there.
struct Values {
  std::vector<float> floats;
  Ints ints;
};

// The comments list a term's inputs, and which fields of its Recipe it uses.
enum class Op {
  kInput,        // numbers: the port's index.
  kConstant,     //
  kRandom,       // In a loop, the turn; function: the operator; numbers: its
                 // own, a Distribution.
  kSequence,     // The items of an ONNX sequence.
  kCast,         // x; function: empty, kExactCast or kQuantizedSum.
  kCarry,        // next, previous. Is `next`, and marks it as a new state.
  kReshape,      // x.
  kTranspose,    // x; axes.
  kSlice,        // x; axes: one; numbers: start, step.
  kConcat,       // The parts; axes: one.
  kExpand,       // x, of the same rank.
  kPad,          // x, value; numbers: the count before each axis.
  kGather,       // x, indices [n]; axes: one.
  kUnary,        // x; function and alpha, as the activation layer has them.
  kBinary,       // a, b; function, as the arithmetic layer has it.
  kSelect,       // condition, a, b.
  kReduce,       // x; function; axes, which stay as ones.
  kSoftmax,      // x; function; axes: one.
  kDense,        // x, weights [out, in], and perhaps a bias.
  kMatMul,       // a, b, of one rank.
  kConvolution,  // x [N, C, ...], weights, and perhaps a bias; window.
  kPool,         // x [N, C, ...]; function; window.
  kBatchNorm,    // x [N, C, ...], gamma, beta, mean, variance; alpha: epsilon.
  // A loop that is not unrolled. Its body is the terms that depend on its
  // kTurn.
  kTurn,        // numbers: its own, the count of turns.
  kCarried,     // The turn, the first value; numbers: its place among them.
  kLoop,        // The turn, the first values, the next ones, and those that are
                // collected; numbers: how many are carried. It has no value.
  kLoopResult,  // A kLoop; numbers: its place among the next and the collected.
  // Only DecideOnSampling makes this. Function and axes are the sample layer's
  // distribution and choices, and the numbers are those of its kRandom.
  kSample,  // Means and log-stddevs [n], or logits [n].
  // Only fusion makes the rest.
  kStandardize,  // x, mean, precision, and perhaps an Epsilon's three; axes.
  kBound,        // x, lower, upper: each one number, or one for each feature.
  kLayerNorm,    // x, and perhaps gamma and beta; axes; alpha: epsilon.
  kAttention,    // q, k, v [H, T, D]; alpha: scale; numbers: whether causal.
  kGru,          // x, h, and the layer's four parameters.
  kLstm,         // x, h, c, and the four parameters.
  kLstmCell,     // A kLstm, whose second result this is.
  // Only KeepWholeNumbersExact makes this.
  kRangeCheck,  // x; numbers: the lowest and the highest that a row may have.
};

// Dropout in training mode stands in for its result, and is never served.
enum class Distribution { kNormal, kUniform, kOfDropout };

// Marks a cast whose float stands for a whole number, and must not round it.
inline constexpr char kExactCast[] = "exact";
// The same for a sum of quantized products, which may be rounded if it is cast
// straight back to float.
inline constexpr char kQuantizedSum[] = "quantized sum";

// Each list has an entry for each spatial axis.
struct Window {
  Ints kernel, stride, dilation, before, after;
  bool ceil_mode = false;
  bool count_padding = false;
  auto operator<=>(const Window&) const = default;
};

struct Term;
using Ref = const Term*;
using Refs = std::vector<Ref>;

// All that decides a term's value.
struct Recipe {
  Op op = Op::kConstant;
  Type type = Type::kFloat;
  Shape shape;
  Refs inputs;
  std::string function;
  Ints axes;
  Ints numbers;
  float alpha = 0;  // Never NaN.
  Window window;
  auto operator<=>(const Recipe&) const = default;
};

struct Term : Recipe {
  int id = 0;                            // Higher than its inputs'.
  std::shared_ptr<const Values> values;  // Of a constant.
  Ref random = nullptr;  // A kRandom or a kSample that it depends on.
  bool learned = false;  // Whether it comes after a layer with weights.
  bool fed = false;      // Whether it depends on an input or on noise.
  Ref turn = nullptr;    // The kTurn of the loop whose body it is in.
  std::string origin;    // The file's node, for messages.

  bool constant() const { return op == Op::kConstant; }
  bool is(Op kind, const char* name) const {
    return op == kind && function == name;
  }
  int64_t rank() const { return std::ssize(shape); }
  int64_t size() const { return ElementCount(shape); }
  // Of a constant.
  float at(int64_t index) const {
    if (type == Type::kFloat) return values->floats[index];
    const int64_t number = values->ints[index];
    return type == Type::kUint64
               ? static_cast<float>(static_cast<uint64_t>(number))
               : static_cast<float>(number);
  }
};

bool IsOneOf(Ref term, Op op, std::initializer_list<const char*> functions);

inline Distribution DistributionOf(Ref random) {
  return static_cast<Distribution>(random->numbers[1]);
}

inline int64_t TurnsOf(Ref turn) { return turn->numbers[1]; }

// The number of elements, which may be 0. Refuses a negative dimension, too
// many axes and more than `limit` elements, without overflowing.
int64_t CheckedSize(const Shape& shape, int64_t limit);

// 0, 1, ... count - 1.
Ints Iota(int64_t count);
// Entry i is `list[indices[i]]`.
Ints Take(const Ints& list, const Ints& indices);
// The product of the dimensions from `begin` up to `end`.
int64_t Product(const Shape& shape, int64_t begin, int64_t end);
Ints Strides(const Shape& shape);
// With ones in front, up to `rank` axes.
Shape WithRank(Shape shape, int64_t rank);
Shape Broadcast(const Shape& a, const Shape& b);
bool Contains(const Ints& list, int64_t value);

// Whether a constant's number is whole, and of more than 2^24 in size.
bool IsBeyondFloat(Ref constant, int64_t index);
// Refuses a constant that has such a number. `reader` is the message's subject.
void CheckFitsFloat(Ref constant, const std::string& reader);

// The terms that `roots` need, inputs first.
Refs Reachable(const Refs& roots);

}  // namespace reflexd::onnx_import
