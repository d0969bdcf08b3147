#include "core/cuda/cublas_lt.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

// Glob patterns, for when the dynamic linker does not know the library.
std::vector<std::string> Folders() {
  std::vector<std::string> folders;
  std::vector<std::string> python_prefixes;
  const auto add = [](std::vector<std::string>& to, const char* variable,
                      const char* suffix) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value == '/') {
      to.push_back(absl::StrCat(value, suffix));
    }
  };
  add(folders, "CUDA_HOME", "/lib64");
  add(folders, "CUDA_PATH", "/lib64");
  add(folders, "CONDA_PREFIX", "/lib");
  folders.emplace_back("/usr/local/cuda*/lib64");
  add(python_prefixes, "VIRTUAL_ENV", "");
  add(python_prefixes, "CONDA_PREFIX", "");
  add(python_prefixes, "HOME", "/.local");
  python_prefixes.emplace_back("/usr/local");
  for (const std::string& prefix : python_prefixes) {
    folders.push_back(prefix + "/lib/python3*/*-packages/nvidia/*/lib");
  }
  return folders;
}

absl::StatusOr<void*> OpenLibrary() {
  const std::string name = absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library != nullptr) return library;
  const std::string cause = dlerror();
  for (const std::string& folder : Folders()) {
    glob_t found{};
    glob(absl::StrCat(folder, "/", name).c_str(), 0, nullptr, &found);
    for (size_t i = 0; i < found.gl_pathc && library == nullptr; ++i) {
      library = dlopen(found.gl_pathv[i], RTLD_NOW | RTLD_LOCAL);
    }
    globfree(&found);
    if (library != nullptr) return library;
  }
  return absl::FailedPreconditionError(absl::StrFormat(
      "this model needs cuBLASLt (%s); install cuBLAS %d from the CUDA toolkit "
      "or from pip, or put its folder in LD_LIBRARY_PATH",
      cause, CUBLAS_VER_MAJOR));
}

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
  template <typename Function>
  Function Find(const char* name) {
    void* address = dlsym(library, name);
    if (address == nullptr) missing = name;
    return reinterpret_cast<Function>(address);
  }

  absl::Status Check(const char* name, cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
    return {status == CUBLAS_STATUS_ALLOC_FAILED
                ? absl::StatusCode::kResourceExhausted
                : absl::StatusCode::kInternal,
            absl::StrCat(name, ": ", GetStatusString(status))};
  }

  void* library = nullptr;  // Never closed.
  const char* missing = nullptr;
  cublasLtHandle_t handle = nullptr;

#define REFLEXD_IMPORT(name)       \
  decltype(&cublasLt##name) name = \
      Find<decltype(&cublasLt##name)>("cublasLt" #name)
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
#undef REFLEXD_IMPORT
};

#define CALL(api, name, ...) \
  (api).Check("cublasLt" #name, (api).name(__VA_ARGS__))

absl::StatusOr<std::unique_ptr<CublasLt>> CublasLt::Load() {
  ASSIGN_OR_RETURN(void* library, OpenLibrary());
  auto api = std::make_unique<Api>(Api{library});
  if (api->missing != nullptr) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the installed cuBLASLt lacks %s; install a newer one", api->missing));
  }
  RETURN_IF_ERROR(CALL(*api, Create, &api->handle));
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

  RETURN_IF_ERROR(
      CALL(api, MatmulDescCreate, &operation,
           call.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
           CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    return CALL(api, MatmulDescSetAttribute, operation, name, &value,
                sizeof(value));
  };
  RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSA,
                      int32_t{call.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N}));
  RETURN_IF_ERROR(
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{EpilogueOf(call.epilogue)}));
  if (call.bias != nullptr) {
    RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, call.bias));
  }
  for (const auto& [layout, matrix] :
       {std::pair{&a, call.a}, {&b, call.b}, {&d, call.d}}) {
    RETURN_IF_ERROR(CALL(api, MatrixLayoutCreate, layout, TypeOf(matrix.type),
                         matrix.rows, matrix.columns, matrix.leading));
  }

  RETURN_IF_ERROR(CALL(api, MatmulPreferenceCreate, &preference));
  const uint64_t workspace_bytes = call.workspace_bytes;
  RETURN_IF_ERROR(CALL(api, MatmulPreferenceSetAttribute, preference,
                       CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                       &workspace_bytes, sizeof(workspace_bytes)));
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  RETURN_IF_ERROR(CALL(api, MatmulAlgoGetHeuristic, api.handle, operation, a, b,
                       d, d, preference, 1, &best, &found));
  if (found == 0) {
    return absl::UnimplementedError(absl::StrFormat(
        "cuBLASLt has no algorithm for a %d x %d x %d product in this "
        "precision; use fp32",
        call.d.rows, call.d.columns, call.b.rows));
  }

  const float alpha = 1;
  const float beta = 0;  // So that C, which is d, is never read.
  void* result = const_cast<void*>(call.d.data);
  return CALL(api, Matmul, api.handle, operation, &alpha, call.a.data, a,
              call.b.data, b, &beta, result, d, result, d, &best.algo,
              call.workspace, workspace_bytes, stream);
}

}  // namespace reflexd::cuda
