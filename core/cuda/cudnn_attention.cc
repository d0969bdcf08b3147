// cuDNN's fused attention, through its graph API.

#include <iterator>

#include "core/cuda/cudnn_handle.h"

namespace reflexd::cuda {
namespace {

using Descriptor = cudnnBackendDescriptor_t;

enum Uid : int64_t { kQ = 1, kK, kV, kResult, kScale };

struct Attribute {
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
  const void* values;
  int64_t count = 1;
};

Attribute Link(cudnnBackendAttributeName_t name, const Descriptor& to) {
  return {name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &to};
}

}  // namespace

class GraphParts : public CudnnDescriptors {
 public:
  using CudnnDescriptors::CudnnDescriptors;

  absl::StatusOr<Descriptor> Build(
      cudnnBackendDescriptorType_t type,
      std::initializer_list<Attribute> attributes) {
    ASSIGN_OR_RETURN(const Descriptor made, New(type));
    for (const Attribute& a : attributes) {
      RETURN_IF_ERROR(CUDNN_CALL(BackendSetAttribute, made, a.name, a.type,
                                 a.count, a.values));
    }
    RETURN_IF_ERROR(CUDNN_CALL(BackendFinalize, made));
    return made;
  }

  // Packed. The scale is a float on the host, and the others are bf16.
  absl::StatusOr<Descriptor> Tensor(int64_t uid, std::array<int64_t, 4> dims) {
    const bool by_value = uid == kScale;
    const cudnnDataType_t type =
        by_value ? CUDNN_DATA_FLOAT : CUDNN_DATA_BFLOAT16;
    const int64_t strides[] = {dims[1] * dims[2] * dims[3], dims[2] * dims[3],
                               dims[3], 1};
    const int64_t alignment = by_value ? alignof(float) : kDnnAlignment;
    return Build(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        {{CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &uid},
         {CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &type},
         {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, dims.data(), 4},
         {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides, 4},
         {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &alignment},
         {CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &by_value}});
  }

  absl::StatusOr<Descriptor> Operation(
      [[maybe_unused]] const AttentionProblem& p) {
#if CUDNN_VERSION >= REFLEXD_CUDNN_WITH_ATTENTION
    if (api_.GetVersion() >= REFLEXD_CUDNN_WITH_ATTENTION) {
      const std::array<int64_t, 4> asks = {p.batch, p.heads, p.queries,
                                           p.width};
      const std::array<int64_t, 4> keys = {p.batch, p.heads, p.keys, p.width};
      ASSIGN_OR_RETURN(const Descriptor q, Tensor(kQ, asks));
      ASSIGN_OR_RETURN(const Descriptor k, Tensor(kK, keys));
      ASSIGN_OR_RETURN(const Descriptor v, Tensor(kV, keys));
      ASSIGN_OR_RETURN(const Descriptor result, Tensor(kResult, asks));
      ASSIGN_OR_RETURN(const Descriptor scale, Tensor(kScale, {1, 1, 1, 1}));
      return Build(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
                   {Link(CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, q),
                    Link(CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, k),
                    Link(CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, v),
                    Link(CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, result),
                    Link(CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, scale)});
    }
#endif
    return absl::UnimplementedError("it needs cuDNN 9.13.1 or later");
  }

  // The first of the heuristics' engines that makes a plan.
  absl::StatusOr<Descriptor> Plan(cudnnHandle_t handle, Descriptor operation) {
    ASSIGN_OR_RETURN(const Descriptor graph,
                     Build(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
                           {Link(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation),
                            {CUDNN_ATTR_OPERATIONGRAPH_HANDLE,
                             CUDNN_TYPE_HANDLE, &handle}}));
    const cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
    ASSIGN_OR_RETURN(
        const Descriptor heuristics,
        Build(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
              {Link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph),
               {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &mode}}));
    Descriptor engines[8] = {};
    for (Descriptor& engine : engines) {
      ASSIGN_OR_RETURN(engine, New(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
    }
    int64_t count = 0;
    RETURN_IF_ERROR(CUDNN_CALL(
        BackendGetAttribute, heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS,
        CUDNN_TYPE_BACKEND_DESCRIPTOR, std::size(engines), &count, engines));
    absl::Status cause = absl::UnimplementedError("none suits its shape");
    for (int64_t i = 0; i < std::min(count, std::ssize(engines)); ++i) {
      const absl::StatusOr<Descriptor> plan =
          Build(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                {{CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &handle},
                 Link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engines[i])});
      if (plan.ok()) return plan;
      cause = plan.status();
    }
    return absl::UnimplementedError(
        absl::StrFormat("cuDNN has no engine for it: %s", cause.message()));
  }
};

struct CudnnHandle::AttentionPlan {
  explicit AttentionPlan(const CudnnApi& api) : parts(api) {}

  GraphParts parts;
  Descriptor plan = nullptr;
  int64_t workspace_bytes = 0;
};

absl::StatusOr<int64_t> CudnnHandle::PlanAttention(
    const AttentionProblem& problem) {
  if (!attention_plans_.contains(problem)) {
    auto made = std::make_shared<AttentionPlan>(api_);
    ASSIGN_OR_RETURN(const Descriptor operation,
                     made->parts.Operation(problem));
    ASSIGN_OR_RETURN(made->plan, made->parts.Plan(handle_, operation));
    int64_t count = 0;
    RETURN_IF_ERROR(CUDNN_CALL(BackendGetAttribute, made->plan,
                               CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                               CUDNN_TYPE_INT64, 1, &count,
                               &made->workspace_bytes));
    attention_plans_[problem] = std::move(made);
  }
  return attention_plans_[problem]->workspace_bytes;
}

absl::Status CudnnHandle::Attend(const AttentionProblem& problem,
                                 const AttentionData& data,
                                 Workspace workspace) {
  const int64_t uids[] = {kQ, kK, kV, kResult, kScale};
  const void* addresses[] = {data.q, data.k, data.v, data.result, &data.scale};
  GraphParts parts(api_);
  ASSIGN_OR_RETURN(
      const Descriptor pack,
      parts.Build(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
                  {{CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, uids,
                    std::size(uids)},
                   {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                    addresses, std::size(addresses)},
                   {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
                    &workspace.address}}));
  return CUDNN_CALL(BackendExecute, handle_, attention_plans_.at(problem)->plan,
                    pack);
}

}  // namespace reflexd::cuda
