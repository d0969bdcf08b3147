#include "core/cuda/attention.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "core/base/random.h"
#include "core/base/status.h"
#include "core/cuda/runner.h"

namespace reflexd::cuda {
namespace {

using ops::BufferId;

// What cuDNN's kernel takes on every GPU that has bf16.
constexpr int kWidthStep = 8;
constexpr int kMaxWidth = 128;

class Matcher {
 public:
  explicit Matcher(const ops::Program& program)
      : program_(program),
        writer_(program.buffers.size()),
        readers_(program.buffers.size()) {
    for (size_t i = 0; i < program.ops.size(); ++i) {
      for (const BufferId id : program.ops[i].inputs) ++readers_[id];
      for (const BufferId id : program.ops[i].outputs) writer_[id] = i;
    }
    for (const BufferId id : program.outputs) ++readers_[id];
    for (const BufferId id : program.guards) ++readers_[id];
    for (const ops::Carry& carry : program.states) ++readers_[carry.next];
  }

  // Whether op `last` multiplies by the result of a softmax.
  bool EndsAttention(size_t last) const {
    const ops::Op& op = program_.ops[last];
    if (op.As<ops::MatMul>() == nullptr) return false;
    const auto& writer = writer_[op.inputs[0]];
    return writer && program_.ops[*writer].As<ops::Softmax>() != nullptr;
  }

  // Follows such an op back to the product of queries and keys.
  absl::StatusOr<AttentionMatch> Match(size_t last) const {
    const auto& mixing = *program_.ops[last].As<ops::MatMul>();
    AttentionMatch match{.ops = {last}};
    const ops::Op* op = TakeWriter(program_.ops[last].inputs[0], match);
    if (op == nullptr || op->As<ops::Softmax>()->width != mixing.k) {
      return absl::UnimplementedError("its weights have another use");
    }
    op = TakeWriter(op->inputs[0], match);
    while (op != nullptr && op->As<ops::Map>() != nullptr) {
      const std::optional<BufferId> scaled = Unscale(*op, match.shape.scale);
      op = scaled ? TakeWriter(*scaled, match) : nullptr;
    }
    const auto* scores = op == nullptr ? nullptr : op->As<ops::MatMul>();
    if (scores == nullptr) {
      return absl::UnimplementedError("it is masked or causal");
    }
    match.inputs = {op->inputs[0], op->inputs[1], program_.ops[last].inputs[1]};
    const auto is_shared = [&](BufferId id) {
      return program_.buffers[id].shared();
    };
    if (scores->transpose_a || !scores->transpose_b || mixing.transpose_a ||
        mixing.transpose_b || scores->count != mixing.count ||
        scores->n != mixing.k || std::ranges::any_of(match.inputs, is_shared)) {
      return absl::UnimplementedError("its operands lie in another order");
    }
    if (scores->k != mixing.n || mixing.n % kWidthStep != 0 ||
        mixing.n > kMaxWidth) {
      return absl::UnimplementedError(absl::StrFormat(
          "its heads are not all one multiple of %d wide, up to %d", kWidthStep,
          kMaxWidth));
    }
    match.shape = {static_cast<int>(mixing.count), static_cast<int>(mixing.m),
                   static_cast<int>(mixing.k), static_cast<int>(mixing.n),
                   match.shape.scale};
    std::ranges::reverse(match.ops);
    return match;
  }

 private:
  // The op that writes `id`, which joins the match, if nothing else reads it.
  const ops::Op* TakeWriter(BufferId id, AttentionMatch& match) const {
    if (readers_[id] != 1 || !writer_[id]) return nullptr;
    match.ops.push_back(*writer_[id]);
    return &program_.ops[*writer_[id]];
  }

  // If the Map only scales a value by a positive number, notes that and returns
  // the value.
  std::optional<BufferId> Unscale(const ops::Op& op, float& scale) const {
    const Function f = op.As<ops::Map>()->f.function;
    if (f != Function::kMultiply && f != Function::kDivide) return std::nullopt;
    const bool swapped =
        f == Function::kMultiply && program_.buffers[op.inputs[0]].shared();
    const BufferId value = op.inputs[swapped ? 1 : 0];
    const ops::Buffer& factor = program_.buffers[op.inputs[swapped ? 0 : 1]];
    if (factor.kind != ops::Buffer::Kind::kConstant || factor.size != 1 ||
        program_.buffers[value].size != program_.buffers[op.outputs[0]].size) {
      return std::nullopt;
    }
    const float number = factor.data->values[0];
    scale = f == Function::kMultiply ? scale * number : scale / number;
    if (!std::isnormal(scale) || scale < 0) return std::nullopt;
    return value;
  }

  const ops::Program& program_;
  std::vector<std::optional<size_t>> writer_;
  std::vector<int> readers_;
};

// Runs two rows both ways. UNIMPLEMENTED if cuDNN declines or disagrees.
absl::Status Probe(Runner& runner, const AttentionShape& shape,
                   std::vector<Memory>& memory) {
  constexpr int64_t kRows = 2;
  // The results are within 1. Rounding to bf16 moves them by under 0.01.
  constexpr float kTolerance = 0.03F;
  const int64_t lines = int64_t{shape.heads} * shape.queries;
  const int64_t queries = lines * shape.width;
  const int64_t keys = int64_t{shape.heads} * shape.keys * shape.width;
  // Scores then spread over a few units, so that the keys' weights differ.
  const float spread =
      std::sqrt(6 / shape.scale / std::sqrt(static_cast<float>(shape.width)));
  enum { kQ, kK, kV, kScale, kScores, kWeights, kPlain, kFused };
  const int64_t sizes[] = {
      queries, keys,   keys, 1, lines * shape.keys, lines * shape.keys,
      queries, queries};
  std::vector<ops::Argument> x;
  for (const int64_t size : sizes) {
    ASSIGN_OR_RETURN(memory.emplace_back(), runner.Allocate(kRows * size));
    x.push_back({static_cast<float*>(memory.back().get()), size});
  }
  Random random(1);
  for (const int i : {kQ, kK, kV}) {
    std::vector<float> values(kRows * x[i].size);
    for (float& value : values) value = random.Uniform(i == kV ? 1 : spread);
    RETURN_IF_ERROR(runner.Write(values, x[i].data));
  }
  RETURN_IF_ERROR(runner.Write({shape.scale, shape.scale}, x[kScale].data));

  RETURN_IF_ERROR(
      runner.Attend(shape, {kRows, {x[kQ], x[kK], x[kV]}, {x[kFused]}}));
  RETURN_IF_ERROR(runner.Run(ops::MatMul{shape.heads, shape.queries,
                                         shape.width, shape.keys, false, true},
                             {kRows, {x[kQ], x[kK]}, {x[kWeights]}}));
  RETURN_IF_ERROR(
      runner.Run(ops::Map{{Function::kMultiply}, {x[kScores].size}, {{1}, {0}}},
                 {kRows, {x[kWeights], x[kScale]}, {x[kScores]}}));
  RETURN_IF_ERROR(runner.Run(ops::Softmax{lines, shape.keys},
                             {kRows, {x[kScores]}, {x[kWeights]}}));
  RETURN_IF_ERROR(runner.Run(
      ops::MatMul{shape.heads, shape.queries, shape.keys, shape.width},
      {kRows, {x[kWeights], x[kV]}, {x[kPlain]}}));

  std::vector<float> plain(kRows * queries);
  std::vector<float> fused(kRows * queries);
  RETURN_IF_ERROR(runner.Read(x[kPlain].data, absl::MakeSpan(plain)));
  RETURN_IF_ERROR(runner.Read(x[kFused].data, absl::MakeSpan(fused)));
  const auto near = [](float a, float b) {
    return std::abs(a - b) <= kTolerance;
  };
  if (std::ranges::equal(plain, fused, near)) return absl::OkStatus();
  return absl::UnimplementedError("cuDNN's result differed on a sample");
}

absl::Status Probe(Device& device, const AttentionShape& shape) {
  Notices none;
  ASSIGN_OR_RETURN(const auto runner, Runner::Create(device, none));
  std::vector<Memory> memory;
  absl::Status status = Probe(*runner, shape, memory);
  status.Update(runner->Wait());
  return status;
}

}  // namespace

std::string UnfusedAttention(absl::string_view why) {
  return absl::StrFormat("attention runs without cuDNN's fused kernel (%s)",
                         why);
}

absl::StatusOr<std::vector<AttentionMatch>> FusableAttention(
    const ops::Program& program, Device& device, Notices& notices) {
  const Matcher matcher(program);
  std::vector<AttentionMatch> matches;
  std::map<AttentionShape, absl::Status> probed;
  for (size_t i = 0; i < program.ops.size(); ++i) {
    if (!matcher.EndsAttention(i)) continue;
    const absl::StatusOr<AttentionMatch> match = matcher.Match(i);
    if (match.ok() && !probed.contains(match->shape)) {
      probed[match->shape] = Probe(device, match->shape);
    }
    RETURN_IF_ERROR(device.health());
    const absl::Status status =
        match.ok() ? probed[match->shape] : match.status();
    if (status.ok()) {
      matches.push_back(*match);
    } else {
      notices.Add(UnfusedAttention(status.message()));
    }
  }
  return matches;
}

}  // namespace reflexd::cuda
