#include "core/cuda/cublas_lt.h"

#include <cublasLt.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"
#include "core/cuda/shared_library.h"

namespace reflexd::cuda {
namespace {

cudaDataType TypeOf(DataType type) {
  switch (type) {
    case DataType::kBfloat16:
      return CUDA_R_16BF;
    case DataType::kHalf:
      return CUDA_R_16F;
    case DataType::kFloat:
      break;
  }
  return CUDA_R_32F;
}

cublasLtEpilogue_t EpilogueOf(Epilogue epilogue) {
  switch (epilogue) {
    case Epilogue::kBias:
      return CUBLASLT_EPILOGUE_BIAS;
    case Epilogue::kRelu:
      return CUBLASLT_EPILOGUE_RELU;
    case Epilogue::kReluBias:
      return CUBLASLT_EPILOGUE_RELU_BIAS;
    case Epilogue::kNone:
      break;
  }
  return CUBLASLT_EPILOGUE_DEFAULT;
}

}  // namespace

// Each function has the type that NVIDIA's header declares for it.
struct CublasLt::Api {
  absl::Status Check(const char* name, cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
    absl::StatusCode code = absl::StatusCode::kInternal;
    if (status == CUBLAS_STATUS_ALLOC_FAILED) {
      code = absl::StatusCode::kResourceExhausted;
    } else if (status == CUBLAS_STATUS_NOT_SUPPORTED ||
               status == CUBLAS_STATUS_ARCH_MISMATCH) {
      code = absl::StatusCode::kUnimplemented;
    }
    return {code, absl::StrCat(name, ": ", GetStatusString(status))};
  }

  SharedLibrary library;
  cublasLtHandle_t handle = nullptr;

#define REFLEXD_IMPORT(name)       \
  decltype(&cublasLt##name) name = \
      library.Find<decltype(&cublasLt##name)>("cublasLt" #name)
  REFLEXD_IMPORT(Create);
  REFLEXD_IMPORT(Destroy);
  REFLEXD_IMPORT(GetStatusString);
  REFLEXD_IMPORT(Matmul);
  REFLEXD_IMPORT(MatmulAlgoGetHeuristic);
  REFLEXD_IMPORT(MatmulDescCreate);
  REFLEXD_IMPORT(MatmulDescDestroy);
  REFLEXD_IMPORT(MatmulDescSetAttribute);
  REFLEXD_IMPORT(MatmulPreferenceCreate);
  REFLEXD_IMPORT(MatmulPreferenceDestroy);
  REFLEXD_IMPORT(MatmulPreferenceSetAttribute);
  REFLEXD_IMPORT(MatrixLayoutCreate);
  REFLEXD_IMPORT(MatrixLayoutDestroy);
  REFLEXD_IMPORT(MatrixLayoutSetAttribute);
#undef REFLEXD_IMPORT
};

#define LT_CALL(api, name, ...) \
  (api).Check("cublasLt" #name, (api).name(__VA_ARGS__))

absl::StatusOr<std::unique_ptr<CublasLt>> CublasLt::Load() {
  const auto library =
      SharedLibrary::Open(absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR));
  if (!library.ok()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "this model needs cuBLASLt (%s); install cuBLAS %d from the CUDA "
        "toolkit or from pip, or put its folder in LD_LIBRARY_PATH",
        library.status().message(), CUBLAS_VER_MAJOR));
  }
  auto api = std::make_unique<Api>(Api{*library});
  if (const char* missing = api->library.missing()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the installed cuBLASLt lacks %s; install a newer one", missing));
  }
  RETURN_IF_ERROR(LT_CALL(*api, Create, &api->handle));
  return std::unique_ptr<CublasLt>(new CublasLt(std::move(api)));
}

CublasLt::CublasLt(std::unique_ptr<Api> api) : api_(std::move(api)) {}

CublasLt::~CublasLt() { api_->Destroy(api_->handle); }

absl::Status CublasLt::Matmul(cudaStream_t stream,
                              const MatmulCall& call) const {
  const Api& api = *api_;
  cublasLtMatmulDesc_t operation = nullptr;
  cublasLtMatmulPreference_t preference = nullptr;
  cublasLtMatrixLayout_t a = nullptr;
  cublasLtMatrixLayout_t b = nullptr;
  cublasLtMatrixLayout_t d = nullptr;
  // Descriptors live on the host; enqueued or captured work does not use them.
  const absl::Cleanup destroy = [&] {
    for (cublasLtMatrixLayout_t layout : {a, b, d}) {
      if (layout != nullptr) api.MatrixLayoutDestroy(layout);
    }
    if (preference != nullptr) api.MatmulPreferenceDestroy(preference);
    if (operation != nullptr) api.MatmulDescDestroy(operation);
  };

  RETURN_IF_ERROR(LT_CALL(api, MatmulDescCreate, &operation,
                          call.bf16   ? CUBLAS_COMPUTE_32F_FAST_16BF
                          : call.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                      : CUBLAS_COMPUTE_32F,
                          CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    return LT_CALL(api, MatmulDescSetAttribute, operation, name, &value,
                   sizeof(value));
  };
  RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSA,
                      int32_t{call.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N}));
  RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSB,
                      int32_t{call.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N}));
  RETURN_IF_ERROR(
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{EpilogueOf(call.epilogue)}));
  if (call.bias != nullptr) {
    RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias));
  }
  for (const auto& [layout, matrix] :
       {std::pair{&a, call.a}, {&b, call.b}, {&d, call.d}}) {
    RETURN_IF_ERROR(LT_CALL(api, MatrixLayoutCreate, layout,
                            TypeOf(matrix.type), matrix.rows, matrix.columns,
                            matrix.leading));
    if (call.batch == 1) continue;
    const auto batch = static_cast<int32_t>(call.batch);
    RETURN_IF_ERROR(LT_CALL(api, MatrixLayoutSetAttribute, *layout,
                            CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch,
                            sizeof(batch)));
    RETURN_IF_ERROR(LT_CALL(api, MatrixLayoutSetAttribute, *layout,
                            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                            &matrix.batch_stride, sizeof(matrix.batch_stride)));
  }

  RETURN_IF_ERROR(LT_CALL(api, MatmulPreferenceCreate, &preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name,
                          auto value) {
    return LT_CALL(api, MatmulPreferenceSetAttribute, preference, name, &value,
                   sizeof(value));
  };
  const uint64_t workspace_bytes = call.workspace.bytes;
  RETURN_IF_ERROR(
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes));
  for (const auto& [name, alignment] :
       {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, call.a.alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, call.b.alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, call.d.alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, call.d.alignment}}) {
    RETURN_IF_ERROR(prefer(name, static_cast<uint32_t>(alignment)));
  }
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  RETURN_IF_ERROR(LT_CALL(api, MatmulAlgoGetHeuristic, api.handle, operation, a,
                          b, d, d, preference, 1, &best, &found));
  if (found == 0) {
    return absl::UnimplementedError("cuBLASLt has no algorithm for it");
  }

  const float alpha = 1;
  const float beta = call.accumulate ? 1 : 0;  // At 0, C is never read.
  void* result = call.d.data;
  return LT_CALL(api, Matmul, api.handle, operation, &alpha, call.a.data, a,
                 call.b.data, b, &beta, result, d, result, d, &best.algo,
                 call.workspace.address, workspace_bytes, stream);
}

}  // namespace reflexd::cuda
