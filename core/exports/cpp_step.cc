#include "core/exports/cpp_step.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "core/exports/cpp_text.h"
#include "core/exports/writers.h"

namespace reflexd::exports {
namespace {

// Of the arguments $0, $1 and $2, and of the setting $3. Null for the
// gradients, which no plan holds.
const char* FormulaOf(Function function) {
  using enum Function;
  // clang-format off
  switch (function) {
    case kIdentity: return "$0";
    case kSigmoid: return "sigmoid($0)";
    case kTanh: return "tanhf($0)";
    case kRelu: return "$0 < 0.0f ? 0.0f : $0";
    case kLeakyRelu: return "$0 < 0.0f ? $3 * $0 : $0";
    case kElu: return "$0 > 0.0f ? $0 : $3 * expm1f($0)";
    case kGelu: return "0.5f * $0 * erfcf(-0.70710678f * $0)";
    case kGeluTanh: return "gelu_tanh($0, 0.79788456f)";
    case kGeluRltools: return "gelu_tanh($0, 0.39894228f)";
    case kFastTanh: return "fast_tanh($0)";
    case kSilu: return "$0 * sigmoid($0)";
    case kMish: return "$0 * tanhf(softplus($0))";
    case kSoftplus: return "softplus($0)";
    case kExp: return "expf($0)";
    case kLog: return "logf($0)";
    case kSqrt: return "sqrtf($0)";
    case kAbs: return "fabsf($0)";
    case kErf: return "erff($0)";
    case kSin: return "sinf($0)";
    case kCos: return "cosf($0)";
    case kAsin: return "asinf($0)";
    case kAcos: return "acosf($0)";
    case kAtan: return "atanf($0)";
    case kFloor: return "floorf($0)";
    case kTrunc: return "truncf($0)";
    case kRound: return "nearbyintf($0)";
    case kAdd: return "$0 + $1";
    case kSubtract: return "$0 - $1";
    case kMultiply: return "$0 * $1";
    case kDivide: return "$0 / $1";
    case kPower: return "powf($0, $1)";
    case kMinimum: return "$0 < $1 || is_nan($0) ? $0 : $1";
    case kMaximum: return "$0 > $1 || is_nan($0) ? $0 : $1";
    case kFmod: return "fmodf($0, $1)";
    case kLess: return "$0 < $1 ? 1.0f : 0.0f";
    case kLessEqual: return "$0 <= $1 ? 1.0f : 0.0f";
    case kEqual: return "equal($0, $1) ? 1.0f : 0.0f";
    case kSelect: return "equal($0, 0.0f) ? $2 : $1";
    case kClamp: return "clamp($0, $1, $2)";
    case kStandardize: return "($0 - $1) * $2";
    case kMultiplyAdd: return "$0 * $1 + $2";
    default: return nullptr;
  }
  // clang-format on
}

std::string WindowText(const ops::Window& w) {
  return absl::StrFormat("Window{%d, %d, %d, %d, %d, %d, %d, %s}", w.in, w.out,
                         w.kernel, w.stride, w.dilation, w.before, w.after,
                         w.adaptive ? "true" : "false");
}

class StepWriter {
 public:
  explicit StepWriter(const Plan& plan) : plan_(plan), program_(plan.program) {}

  absl::StatusOr<std::string> Write() && {
    int64_t offset = 0;
    for (const ops::Carry& state : program_.states) {
      Call("copy", Plus("carried", offset), Size(state.current),
           Pointer(state.current));
      offset += Size(state.current);
    }
    const Node* node = nullptr;
    for (const ops::Op& op : program_.ops) {
      if (op.node != nullptr && std::exchange(node, op.node) != op.node) {
        Line("// ", StringLiteral(node->name), " (", node->layer->type(), ")");
      }
      op_ = &op;
      if (!std::visit([&](const auto& p) { return Add(p); }, op.primitive)) {
        return CannotHold("a C++ header", *op.node, "it is only for training");
      }
    }
    std::vector<ops::BufferId> next;
    for (const ops::Carry& state : program_.states) next.push_back(state.next);
    Line("// The results.");
    for (const auto& list : {program_.guards, program_.outputs, next}) {
      for (const ops::BufferId id : list) {
        Line("if (!all_finite(", Pointer(id), ", ", Size(id),
             ")) return false;");
      }
    }
    CopyOut(next, "carried");
    CopyOut(program_.outputs, "output");
    return std::move(code_);
  }

 private:
  int64_t Size(ops::BufferId id) const { return program_.buffers[id].size; }

  static std::string Plus(absl::string_view array, int64_t offset) {
    return offset == 0 ? std::string(array)
                       : absl::StrCat(array, " + ", offset);
  }

  // The array that holds a buffer, and where in it.
  std::pair<std::string, int64_t> Place(ops::BufferId id) const {
    const ops::Buffer& buffer = program_.buffers[id];
    if (buffer.shared()) return {ConstantName(id), 0};
    if (buffer.kind == ops::Buffer::Kind::kValue) return {"s", buffer.offset};
    int64_t offset = 0;
    for (int64_t i = 0; i < buffer.offset; ++i) offset += plan_.inputs[i].size;
    return {"input", offset};
  }

  std::string Pointer(ops::BufferId id) const {
    const auto [array, offset] = Place(id);
    return Plus(array, offset);
  }
  std::string X(size_t input) const { return Pointer(op_->inputs[input]); }
  std::string Y(size_t output = 0) const {
    return Pointer(op_->outputs[output]);
  }

  // The element that the counters of Loop name.
  std::string Element(ops::BufferId id, const ops::Strided& where) const {
    const auto [array, start] = Place(id);
    std::vector<std::string> terms;
    if (start + where.offset != 0) {
      terms.push_back(absl::StrCat(start + where.offset));
    }
    for (size_t axis = 0; axis < where.strides.size(); ++axis) {
      const int64_t stride = where.strides[axis];
      if (stride == 0) continue;
      terms.push_back(stride == 1 ? absl::StrCat("i", axis)
                                  : absl::StrCat(stride, " * i", axis));
    }
    return absl::StrCat(array, "[",
                        terms.empty() ? "0" : absl::StrJoin(terms, " + "), "]");
  }

  template <typename... Parts>
  void Line(const Parts&... parts) {
    absl::StrAppend(&code_, "  ", parts..., "\n");
  }

  template <typename... Arguments>
  void Call(const char* function, const Arguments&... arguments) {
    const std::vector<std::string> list = {absl::StrCat(arguments)...};
    Line(function, "(", absl::StrJoin(list, ", "), ");");
  }

  static const char* Bool(bool value) { return value ? "true" : "false"; }

  void Loop(const Shape& extents, const std::string& to,
            const std::string& value) {
    for (size_t axis = 0; axis < extents.size(); ++axis) {
      Line(std::string(2 * axis, ' '),
           absl::Substitute("for (Index i$0 = 0; i$0 < $1; ++i$0)", axis,
                            extents[axis]));
    }
    Line(std::string(2 * extents.size(), ' '), to, " = ", value, ";");
  }

  void CopyOut(const std::vector<ops::BufferId>& buffers, const char* array) {
    int64_t offset = 0;
    for (const ops::BufferId id : buffers) {
      Call("copy", Pointer(id), Size(id), Plus(array, offset));
      offset += Size(id);
    }
  }

  bool Assign(const Shape& extents, Nonlinearity f,
              std::vector<std::string> arguments) {
    const char* formula = FormulaOf(f.function);
    if (formula == nullptr) return false;
    arguments.resize(3);
    Loop(extents, Element(op_->outputs[0], {0, ops::DenseStrides(extents)}),
         absl::Substitute(formula, arguments[0], arguments[1], arguments[2],
                          FloatLiteral(f.alpha)));
    return true;
  }

  // Changes the op's result, with `others` as the further arguments.
  bool Update(Nonlinearity f, std::vector<std::string> others = {}) {
    if (f.function == Function::kIdentity) return true;
    others.insert(others.begin(), Element(op_->outputs[0], {0, {1}}));
    return Assign({Size(op_->outputs[0])}, f, std::move(others));
  }

  // Each Add returns whether it can write the op.
  template <typename P>
  bool Add(const P& /*op*/) {
    return false;
  }

  bool Add(const ops::Map& op) {
    std::vector<std::string> arguments;
    for (size_t i = 0; i < op.strides.size(); ++i) {
      arguments.push_back(Element(op_->inputs[i], {0, op.strides[i]}));
    }
    return Assign(op.extents, op.f, std::move(arguments));
  }

  bool Add(const ops::Rearrange& op) {
    const ops::BufferId y = op_->outputs[0];
    if (op.fill) Loop({Size(y)}, Element(y, {0, {1}}), FloatLiteral(*op.fill));
    for (size_t i = 0; i < op.pieces.size(); ++i) {
      const auto& [extents, from, to] = op.pieces[i];
      Loop(extents, Element(y, to), Element(op_->inputs[i], from));
    }
    return true;
  }

  bool Add(const ops::Reduce& op) {
    constexpr const char* kFormulas[] = {"total($0)",
                                         "total($0) / $1",
                                         "extreme($0, 1.0f)",
                                         "extreme($0, -1.0f)",
                                         "extreme_place($0, 1.0f)",
                                         "extreme_place($0, -1.0f)"};
    const std::string line = absl::StrCat(
        "&", Element(op_->inputs[0], {0, {op.length * op.inner, 1}}), ", ",
        op.length, ", ", op.inner);
    return Assign({op.outer, op.inner}, {},
                  {absl::Substitute(
                      absl::string_view(kFormulas[static_cast<int>(op.method)]),
                      line, FloatLiteral(static_cast<float>(op.length)))});
  }

  bool Add(const ops::Dense& op) {
    Call("dense", X(0), X(1), op_->inputs.size() > 2 ? X(2) : "nullptr",
         op.lines, op.depth, op.width, Y());
    return Update(op.f);
  }

  bool Add(const ops::MatMul& op) {
    Call("matmul", X(0), X(1), op.count, op.m, op.k, op.n, Bool(op.transpose_a),
         Bool(op.transpose_b), Y());
    return true;
  }

  bool Add(const ops::Softmax& op) {
    Call("softmax", X(0), op.lines, op.width, Bool(op.empty_is_zero), Y());
    return true;
  }

  bool Add(const ops::LayerNorm& op) {
    Call("layer_norm", X(0), X(1), X(2), op.lines, op.width,
         FloatLiteral(op.epsilon), Y());
    return true;
  }

  bool Add(const ops::Convolution& op) {
    Call("convolve", X(0), X(1), op.bias ? X(2) : "nullptr",
         WindowText(op.height), WindowText(op.width), op.channels, op.filters,
         op.groups, Y());
    if (op.residual) {
      Update({Function::kAdd}, {Element(op_->inputs.back(), {0, {1}})});
    }
    return Update(op.f);
  }

  bool Add(const ops::Pool& op) {
    constexpr const char* kMethods[] = {"Pooling::kMax", "Pooling::kAverage",
                                        "Pooling::kAverageWithPadding"};
    Call("pool", X(0), WindowText(op.height), WindowText(op.width), op.channels,
         kMethods[static_cast<int>(op.method)], Y(),
         op_->outputs.size() > 1 ? Y(1) : "nullptr");
    return true;
  }

  bool Add(const ops::Lookup& op) {
    Call("lookup", X(0), X(1), op.outer, op.length, op.inner, op.count,
         Bool(op.wrap), Y());
    return true;
  }

  bool Add(const ops::Cell& op) {
    const auto products = [&](size_t side) {
      const size_t weights = op_->inputs.size() - 4 + side;
      return absl::StrFormat("Products{%s, %s, %s, %d}", X(side), X(weights),
                             X(weights + 2), Size(op_->inputs[side]));
    };
    using enum ops::Gates::Kind;
    if (op.gates.kind == kLstm) {
      Call("lstm", products(0), products(1), X(2), Y(0), Y(1));
    } else {
      Call(op.gates.kind == kGru ? "gru" : "gru_fast", products(0), products(1),
           Y());
    }
    return true;
  }

  const Plan& plan_;
  const ops::Program& program_;
  const ops::Op* op_ = nullptr;
  std::string code_;
};

}  // namespace

absl::StatusOr<std::string> StepStatements(const Plan& plan) {
  return StepWriter(plan).Write();
}

std::string ConstantName(ops::BufferId id) { return absl::StrCat("k", id); }

}  // namespace reflexd::exports
