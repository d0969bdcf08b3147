#include "core/cuda/assembler.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/base/status.h"
#include "core/cuda/schedule.h"

namespace reflexd::cuda {
namespace {

// What one block does for a row in about the time that a launch takes.
constexpr int64_t kMaxTileWork = 8192;
// Enough threads to fill a GPU.
constexpr int64_t kManyThreads = int64_t{1} << 16;
// A step's graph has a node for each launch of each turn, and as many segments
// between them.
constexpr int64_t kMaxRepeatedLaunches = int64_t{1} << 18;

Instruction With(Instruction op, Assembler::Operands in,
                 Assembler::Operands out) {
  std::ranges::copy(in, op.in);
  std::ranges::copy(out, op.out);
  return op;
}

Instruction OverUnits(Code code, const ops::Gates& gates) {
  const auto hidden = static_cast<int>(gates.hidden);
  using enum ops::Gates::Kind;
  return {.code = code,
          .items = hidden,
          .depth = gates.count() * hidden,
          .width = hidden,
          .cell = gates.kind == kLstm  ? CellKind::kLstm
                  : gates.kind == kGru ? CellKind::kGru
                                       : CellKind::kFastGru};
}

Instruction OverTable(Code code, const ops::Lookup& lookup) {
  return {.code = code,
          .count = static_cast<int>(lookup.count),
          .lines = static_cast<int>(lookup.outer),
          .depth = static_cast<int>(lookup.length),
          .width = static_cast<int>(lookup.inner),
          .wrap = lookup.wrap,
          .padding_id = static_cast<int>(lookup.padding_id)};
}

}  // namespace

Operand Assembler::NewValue(int64_t size) {
  sizes_.push_back(size);
  return {Home::kValue, Int(size), static_cast<int>(sizes_.size()) - 1};
}

Operand Assembler::NewConstant(const Constant& constant) {
  Int(std::ssize(constant.values));
  program_.constants.push_back(constant);
  return {Home::kConstant, 0, static_cast<int>(program_.constants.size()) - 1};
}

Operand Assembler::Packed(const Operand& weights, Constant::Layout layout,
                          int width, int group) {
  if (weights.home != Home::kConstant) {
    Refuse("its weights are not constant");
    return weights;
  }
  Operand& packed = packed_[{weights.offset, layout, width, group}];
  if (!packed.given()) {
    packed = NewConstant(
        {program_.constants[weights.offset].values, layout, width, group});
  }
  return packed;
}

absl::Status Assembler::Add(const ops::Primitive& primitive, Operands in,
                            Operands out) {
  std::visit([&](const auto& op) { Emit(op, in, out); }, primitive);
  return refusal_;
}

void Assembler::RequireWithin(const Operand& x, float limit) {
  const Instruction check{
      .code = Code::kCheck, .items = x.stride, .scalar = limit, .in = {x}};
  // A small one waits for the step's last kernel, to spare a launch. A large
  // one must not hold on to its memory for so long, and a loop's values do not
  // last that long.
  if (IsLarge(x.stride) || loop_start_) {
    Append(check);
  } else {
    checks_.push_back(check);
  }
}

void Assembler::EndLoop(int64_t turns) {
  const auto body = absl::MakeSpan(program_.instructions).subspan(*loop_start_);
  loop_start_.reset();
  repeated_launches_ +=
      turns * std::ranges::count_if(body, [](const Instruction& op) {
        return op.site != Site::kTile;
      });
  if (repeated_launches_ > kMaxRepeatedLaunches) {
    Refuse(absl::StrFormat("its loops take more than %d launches in a step",
                           kMaxRepeatedLaunches));
  }
  Append({.code = Code::kRepeat,
          .count = Int(turns),
          .lines = Int(std::ssize(body))});
}

bool Assembler::IsLarge(int64_t work) const {
  return !fused() && work > kMaxTileWork;
}

void Assembler::Append(Instruction op, int64_t terms) {
  if (op.site == Site::kTile && (!serving() || IsLarge(op.items * terms))) {
    op.site = Site::kGrid;
  }
  program_.instructions.push_back(op);
}

absl::StatusOr<Program> Assembler::Finish() && {
  RETURN_IF_ERROR(refusal_);
  for (const Instruction& check : checks_) Append(check);
  RETURN_IF_ERROR(Schedule(sizes_, program_));
  return std::move(program_);
}

int Assembler::Int(int64_t value) {
  if (std::abs(value) <= kMaxOperandSize) return static_cast<int>(value);
  Refuse(absl::StrFormat("it needs a value of more than %d numbers",
                         kMaxOperandSize));
  return 1;
}

void Assembler::Refuse(absl::string_view why) {
  refusal_.Update(
      Invalid("a GPU cannot run this, as %s; use the device 'cpu'", why));
}

Walk Assembler::WalkOf(const Shape& extents, absl::Span<const Shape> strides) {
  Walk walk;
  if (extents.size() > Walk::kMaxRank) {
    Refuse(absl::StrFormat("it moves along more than %d axes", Walk::kMaxRank));
    return walk;
  }
  for (const int64_t extent : extents) {
    Walk::Axis& axis = walk.axes[walk.rank];
    axis.extent = Int(extent);
    for (size_t i = 0; i < strides.size() && extent > 1; ++i) {
      axis.strides[i] = Int(strides[i][walk.rank]);
    }
    ++walk.rank;
  }
  return walk;
}

void Assembler::Fill(const Operand& y, float value) {
  Append({.code = Code::kFill, .items = y.stride, .scalar = value, .out = {y}});
}

Operand Assembler::Batched(const Operand& x, int64_t size) {
  const Operand y = NewValue(size);
  Emit(ops::Map{{}, {size}, {{1}}}, {x}, {y});
  return y;
}

void Assembler::Emit(const ops::Map& op, Operands in, Operands out) {
  Append(With({.code = Code::kMap,
               .items = out[0].stride,
               .f = op.f,
               .walk = WalkOf(op.extents, op.strides)},
              in, out));
}

void Assembler::Emit(const ops::Rearrange& op, Operands in, Operands out) {
  if (op.fill) Fill(out[0], *op.fill);
  for (size_t i = 0; i < op.pieces.size(); ++i) {
    const auto& [extents, from, to] = op.pieces[i];
    Instruction move{.code = Code::kMove,
                     .items = Int(ElementCount(extents)),
                     .out = {out[0]},
                     .in = {in[i]},
                     .walk = WalkOf(extents, {from.strides, to.strides})};
    move.walk.starts[0] = Int(from.offset);
    move.walk.starts[1] = Int(to.offset);
    if (op.fill && i == 0) move.in[1] = out[0];  // So that it waits for that.
    Append(move);
  }
}

void Assembler::Emit(const ops::Lookup& op, Operands in, Operands out) {
  Instruction lookup = OverTable(Code::kLookup, op);
  lookup.items = out[0].stride;
  Append(With(lookup, in, out));
}

void Assembler::Emit(const ops::LookupGradient& op, Operands in, Operands out) {
  const bool shared = out[0].stride == 0;
  if (!shared) Fill(out[0], 0);
  Instruction gradient = OverTable(Code::kLookupGradient, op.of);
  const int64_t columns = op.of.outer * op.of.inner;
  gradient.accumulates = true;
  gradient.chunk = Int(std::clamp<int64_t>(
      (shared ? kManyThreads : kWarpSize) / columns, 1, op.of.length));
  gradient.items = Int(columns * gradient.chunk);
  Append(With(gradient, in, out));
}

void Assembler::Emit(const ops::Collect& op, Operands in, Operands out) {
  Append(With({.code = Code::kCollect, .items = Int(op.size)}, in, out));
}

void Assembler::Emit(const ops::Gates& op, Operands in, Operands out) {
  Append(With(OverUnits(Code::kGates, op), in, out));
}

void Assembler::Emit(const ops::GatesGradient& op, Operands in, Operands out) {
  Append(With(OverUnits(Code::kGatesGradient, op.of), in, out));
}

void Assembler::Emit(const ops::Cell& op, Operands in, Operands out) {
  const int64_t width = op.gates.count() * op.gates.hidden;
  const Operands parameters = in.last(4);
  const Operand sums[] = {NewValue(width), NewValue(width)};
  for (const int i : {0, 1}) {
    Emit(ops::Dense{1, in[i].stride, width},
         {in[i], parameters[i], parameters[2 + i]}, {sums[i]});
  }
  Emit(op.gates, {sums[0], sums[1], in[in.size() - 5]}, out);
}

void Assembler::Emit(const ops::Noise& op, Operands /*in*/, Operands out) {
  if (serving()) Refuse("it draws random numbers");
  Append({.code = Code::kNoise,
          .items = out[0].stride,
          .scalar = op.rate,
          .out = {out[0]},
          .stream = op.stream});
}

}  // namespace reflexd::cuda
