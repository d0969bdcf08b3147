#include <algorithm>
#include <cmath>

#include "core/base/narrow.h"
#include "core/base/status.h"
#include "tests/cuda/emulator/dnn.h"

namespace reflexd::emulator {
namespace {

using cuda::AttentionProblem;

constexpr int64_t kAttentionWorkspaceBytes = 256;

// By the rules for compute capability 8.0.
const char* AttentionFault(const AttentionProblem& p) {
  if (std::min({p.batch, p.heads, p.queries, p.keys, p.width}) < 1) {
    return "a dimension is not positive";
  }
  if (p.width % 8 == 0 && p.width <= 128) return nullptr;
  return "a head is not a multiple of 8 wide, up to 128";
}

int64_t Elements(const AttentionProblem& p, int lines) {
  return int64_t{p.batch} * p.heads * lines * p.width;
}

std::vector<float> Widened(const void* address, int64_t count) {
  const auto* bits = static_cast<const uint16_t*>(OnHost(address));
  std::vector<float> values(count);
  std::transform(bits, bits + count, values.begin(), FromBfloat16);
  return values;
}

// As flash attention does, it rounds the weights to bf16 before it divides. A
// score that is not finite passes for a masked one.
void RunAttention(const AttentionProblem& p, const cuda::AttentionData& data) {
  const std::vector<float> q = Widened(data.q, Elements(p, p.queries));
  const std::vector<float> k = Widened(data.k, Elements(p, p.keys));
  const std::vector<float> v = Widened(data.v, Elements(p, p.keys));
  auto* result = static_cast<uint16_t*>(OnHost(data.result));
  std::vector<float> weights(p.keys);
  for (int64_t line = 0; line < std::ssize(q) / p.width; ++line) {
    const int64_t head = line / p.queries * p.keys * p.width;
    for (int64_t j = 0; j < p.keys; ++j) {
      weights[j] =
          data.scale * Dot(&q[line * p.width], &k[head + j * p.width], p.width);
      if (!std::isfinite(weights[j])) weights[j] = -INFINITY;
    }
    const float largest = std::ranges::max(weights);
    float total = 0;
    for (float& weight : weights) {
      weight = std::exp(weight - largest);
      total += weight;
      weight = FromBfloat16(RoundToBfloat16(weight));
    }
    for (int64_t i = 0; i < p.width; ++i) {
      float sum = 0;
      for (int64_t j = 0; j < p.keys; ++j) {
        sum += weights[j] * v[head + j * p.width + i];
      }
      result[line * p.width + i] = RoundToBfloat16(total > 0 ? sum / total : 0);
    }
  }
}

}  // namespace

absl::StatusOr<int64_t> EmulatedDnn::PlanAttention(
    const AttentionProblem& problem) {
  RETURN_IF_ERROR(
      Admit("cudnnBackendFinalize", problem.batch, AttentionFault(problem)));
  RETURN_IF_ERROR(Load(problem));
  return kAttentionWorkspaceBytes;
}

absl::Status EmulatedDnn::Attend(const AttentionProblem& problem,
                                 const cuda::AttentionData& data,
                                 cuda::Workspace workspace) {
  constexpr const char* kName = "cudnnBackendExecute";
  RETURN_IF_ERROR(
      Admit(kName, problem.batch,
            loaded_.contains(problem) ? nullptr : "it has no plan"));
  const int64_t query_bytes = 2 * Elements(problem, problem.queries);
  const int64_t key_bytes = 2 * Elements(problem, problem.keys);
  cuda::AttentionData used = data;
  if (device_.options_.attention_ignores_scale) used.scale = 1;
  return Submit(kName,
                {problem,
                 &Counters::attentions_run,
                 {{data.q, query_bytes},
                  {data.k, key_bytes},
                  {data.v, key_bytes},
                  {data.result, query_bytes, true}},
                 workspace,
                 kAttentionWorkspaceBytes},
                [=] {
                  RunAttention(problem, used);
                  return absl::OkStatus();
                });
}

}  // namespace reflexd::emulator
