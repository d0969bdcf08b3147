#include "core/cuda/lower.h"

#include <cfloat>
#include <map>
#include <utility>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/cuda/assembler.h"

namespace reflexd::cuda {
namespace {

using Kind = ops::Buffer::Kind;

class Lowering {
 public:
  Lowering(const ops::Program& source, const Target& target)
      : source_(source), assembler_(target) {
    for (const ops::Buffer& buffer : source.buffers) {
      operands_.push_back(OperandOf(buffer));
    }
  }

  absl::StatusOr<Program> Run(absl::Span<const PlannedPort> inputs,
                              absl::Span<const AttentionMatch> fused) && {
    int64_t port = 0;
    int64_t state = 0;
    for (size_t i = 0; i < inputs.size(); ++i)
      FetchInput(inputs[i], source_.inputs[i], port);
    for (const ops::Draw& draw : source_.draws)
      Fetch(Code::kInput, draw.buffer, port);
    for (const ops::Carry& carry : source_.states) {
      Fetch(Code::kGather, carry.current, state);
    }
    RETURN_IF_ERROR(AddOps(fused));
    for (const ops::BufferId id : source_.guards) {
      assembler_.RequireWithin(operands_[id], FLT_MAX);
    }
    state = 0;
    for (const ops::Carry& carry : source_.states) {
      Keep(Code::kScatter, carry.next, state);
    }
    for (const ops::BufferId id : source_.outputs)
      Keep(Code::kOutput, id, port);
    return std::move(assembler_).Finish();
  }

 private:
  Operand OperandOf(const ops::Buffer& buffer) {
    if (!buffer.shared()) return assembler_.NewValue(buffer.size);
    if (buffer.kind == Kind::kNormalizers) {
      return {Home::kNormalizers, 0, static_cast<int>(buffer.offset)};
    }
    // The plan may have let go of one that it no longer uses.
    if (buffer.data == nullptr) return {};
    return assembler_.NewConstant({buffer.data->values});
  }

  std::vector<Operand> OperandsOf(absl::Span<const ops::BufferId> ids) const {
    std::vector<Operand> operands;
    for (const ops::BufferId id : ids) operands.push_back(operands_[id]);
    return operands;
  }

  absl::Status AddOps(absl::Span<const AttentionMatch> fused) {
    std::map<size_t, const AttentionMatch*> match_of;
    for (const AttentionMatch& match : fused) {
      for (const size_t index : match.ops) match_of[index] = &match;
    }
    for (const auto [begin, end, turns] : ops::StretchesOf(source_)) {
      if (turns > 1) assembler_.BeginLoop();
      for (size_t i = begin; i < end; ++i) {
        const ops::Op& op = source_.ops[i];
        const auto match = match_of.find(i);
        if (match == match_of.end()) {
          RETURN_IF_ERROR(AddOp(op));
        } else if (i == match->second->ops.back()) {
          assembler_.AddAttention(match->second->shape,
                                  OperandsOf(match->second->inputs),
                                  operands_[op.outputs[0]]);
        }
      }
      if (turns > 1) assembler_.EndLoop(turns);
    }
    return absl::OkStatus();
  }

  absl::Status AddOp(const ops::Op& op) {
    const absl::Status status = assembler_.Add(
        op.primitive, OperandsOf(op.inputs), OperandsOf(op.outputs));
    return status.ok() || op.node == nullptr
               ? status
               : Within("layer " + Quote(op.node->name), status);
  }

  void Fetch(Code code, ops::BufferId id, int64_t& external) {
    const Operand& y = operands_[id];
    assembler_.Append(
        {.code = code, .items = y.stride, .external = external, .out = {y}});
    external += y.stride;
  }

  void FetchInput(const PlannedPort& input, ops::BufferId id,
                  int64_t& external) {
    if (!input.uint8) return Fetch(Code::kInput, id, external);
    const auto words = static_cast<int>(StagedWords(input));
    assembler_.Append({.code = Code::kInputBytes,
                       .items = words,
                       .external = external,
                       .out = {operands_[id]}},
                      /*terms=*/4);
    external += words;
  }

  void Keep(Code code, ops::BufferId id, int64_t& external) {
    const Operand& x = operands_[id];
    assembler_.Append(
        {.code = code, .items = x.stride, .external = external, .in = {x}});
    external += x.stride;
  }

  const ops::Program& source_;
  Assembler assembler_;
  std::vector<Operand> operands_;  // For each buffer.
};

}  // namespace

absl::StatusOr<Program> Lower(const Plan& plan, const Target& target,
                              absl::Span<const AttentionMatch> fused) {
  return Lowering(plan.program, target).Run(plan.inputs, fused);
}

}  // namespace reflexd::cuda
