#include "core/cuda/queue.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

constexpr int kSpreadThreads = 256;
// Beyond this many blocks for each multiprocessor, threads take several items.
constexpr int kSpreadBlocks = 16;

// Some of cuBLASLt's kernels have the batch on an axis of 16 bits.
constexpr int64_t kMaxBatch = 1 << 15;

// What NVIDIA advises for cuBLAS: more from Hopper on.
int64_t ProductWorkspaceBytes(const DeviceInfo& device) {
  return int64_t{device.architecture >= 90 ? 32 : 4} << 20;
}

int BlocksFor(int64_t threads, const DeviceInfo& device) {
  return static_cast<int>(
      std::min<int64_t>((threads + kSpreadThreads - 1) / kSpreadThreads,
                        kSpreadBlocks * device.multiprocessors));
}

float* AddressOf(const Operand& x, const KernelArgs& args) {
  if (x.home == Home::kValue) {
    return args.arena + int64_t{x.offset} * args.capacity;
  }
  return x.home == Home::kNormalizers ? args.normalizers + x.offset : x.address;
}

// A row-major matrix is its own transpose to cuBLASLt. So y = a b is computed
// as y^T = b^T a^T, and nothing is moved.
MatmulCall ProductCall(const Instruction& op, const KernelArgs& args) {
  const auto& [transpose_a, transpose_b, type] = op.product;
  // With one right-hand side for all, the rows are just more lines.
  const bool stacked = op.in[1].stride == 0 && op.in[0].stride != 0 &&
                       op.count == 1 && !transpose_a;
  const int64_t lines = int64_t{op.lines} * (stacked ? args.rows : 1);
  const int64_t batch = stacked ? 1 : int64_t{op.count} * args.rows;
  const auto matrix = [&](const Operand& x, DataType of, int64_t height,
                          int64_t width, bool transposed) {
    if (transposed) std::swap(height, width);
    const bool moves = batch > 1 && x.stride != 0;
    return Matrix{AddressOf(x, args),        of, width, height, width,
                  moves ? height * width : 0};
  };
  const bool relu = op.f.function == Function::kRelu;
  return {.a = matrix(op.in[1], type, op.depth, op.width, transpose_b),
          .b = matrix(op.in[0], type, lines, op.depth, transpose_a),
          .d = matrix(op.out[0], DataType::kFloat, lines, op.width, false),
          .batch = batch,
          .transpose_a = transpose_b,
          .transpose_b = transpose_a,
          .accumulate = op.accumulates,
          .epilogue = op.in[2].given()
                          ? (relu ? Epilogue::kReluBias : Epilogue::kBias)
                          : (relu ? Epilogue::kRelu : Epilogue::kNone),
          .bias = AddressOf(op.in[2], args)};
}

// The largest power of two, up to kDeviceAlignment, that divides all of these.
int AlignmentOf(const Matrix& m, const void* also = nullptr) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(m.data) |
                         reinterpret_cast<uintptr_t>(also) |
                         m.batch_stride * sizeof(float) | kDeviceAlignment;
  return static_cast<int>(bits & -bits);
}

template <typename Field>
Pair PairOf(const Windows& all, Field field) {
  return {static_cast<int>(all.height.*field),
          static_cast<int>(all.width.*field)};
}

ConvolutionProblem ConvolutionOf(const Instruction& op, int rows, bool tf32) {
  using enum ConvolutionProblem::Pass;
  const Windows& all = op.windows;
  const Pair kernel = PairOf(all, &ops::Window::kernel);
  return {
      .pass = op.code == Code::kConvolution ? kForward
              : op.accumulates              ? kBackwardFilter
                                            : kBackwardData,
      .x = Nhwc(rows, all.height.in, all.width.in, all.channels),
      .filter = {all.filters, all.channels / all.groups, kernel[0], kernel[1]},
      .y = Nhwc(rows, all.height.out, all.width.out, all.filters),
      .padding = PairOf(all, &ops::Window::before),
      .stride = PairOf(all, &ops::Window::stride),
      .dilation = PairOf(all, &ops::Window::dilation),
      .groups = all.groups,
      .tf32 = tf32};
}

ConvolutionData DataOf(const Instruction& op, const KernelArgs& args) {
  float* first = AddressOf(op.in[0], args);
  float* second = AddressOf(op.in[1], args);
  float* result = AddressOf(op.out[0], args);
  if (op.code == Code::kConvolution) return {first, second, result};
  if (op.accumulates) return {first, result, second, true};
  return {result, second, first};
}

PoolProblem PoolOf(const Instruction& op, int rows) {
  using enum PoolProblem::Mode;
  using Pooling = Windows::Pooling;
  const Windows& all = op.windows;
  return {.backward = op.code == Code::kPoolGradient,
          .mode = all.pooling == Pooling::kMax       ? kMax
                  : all.pooling == Pooling::kAverage ? kAverageExcludingPadding
                                                     : kAverageIncludingPadding,
          .x = Nhwc(rows, all.height.in, all.width.in, all.channels),
          .y = Nhwc(rows, all.height.out, all.width.out, all.channels),
          .window = PairOf(all, &ops::Window::kernel),
          .padding = PairOf(all, &ops::Window::before),
          .stride = PairOf(all, &ops::Window::stride)};
}

std::string Declined(const char* what, int64_t height, int64_t width,
                     const absl::Status& cause) {
  return absl::StrFormat("a %d x %d %s runs in our own, slower kernel (%s)",
                         height, width, what, cause.message());
}

}  // namespace

KernelLaunch SpreadLaunch(const Instruction& op, const KernelArgs& args,
                          const DeviceInfo& device) {
  const bool once = op.accumulates && op.out[0].stride == 0;
  const int64_t threads = int64_t{op.items} * op.split * (once ? 1 : args.rows);
  return {
      Kernel::kSpread, BlocksFor(threads, device), kSpreadThreads, 0, args, op};
}

TensorDescriptor Nhwc(int64_t n, int64_t h, int64_t w, int64_t c) {
  const auto narrow = [](auto... sizes) {
    return std::array{static_cast<int>(sizes)...};
  };
  return {narrow(n, c, h, w), narrow(h * w * c, 1, w * c, c)};
}

Queue::~Queue() {
  if (!used_dnn_) return;
  device_.Exclusively([&] { return plans_->Leave(stream_); }).IgnoreError();
}

absl::StatusOr<Dnn*> Queue::dnn() {
  used_dnn_ = true;
  return plans_->On(stream_);
}

absl::Status Queue::Enqueue(const Instruction& op, Precision precision,
                            const KernelArgs& args) {
  if (op.site != Site::kLibrary) return Spread(op, args);
  // What has no 16-bit form gets the tensor cores that those precisions ask
  // for.
  const bool tf32 = precision != Precision::kFp32;
  switch (op.code) {
    case Code::kMatMul:
      return Multiply(
          op,
          op.product.type == DataType::kFloat ? precision : Precision::kFp32,
          args);
    case Code::kPool:
    case Code::kPoolGradient:
      return Pool(op, args);
    case Code::kAttention:
      return Attend(op, args);
    default:
      return Convolve(op, tf32, args);
  }
}

absl::Status Queue::Spread(const Instruction& op, const KernelArgs& args) {
  return runtime().Launch(stream_.get(),
                          SpreadLaunch(op, args, runtime().info()));
}

absl::Status Queue::Update(const WeightUpdate& update) {
  return runtime().Launch(stream_.get(),
                          {.kernel = Kernel::kUpdate,
                           .blocks = BlocksFor(update.size, runtime().info()),
                           .threads = kSpreadThreads,
                           .update = update});
}

absl::Status Queue::Multiply(const Instruction& op, Precision rounding,
                             const KernelArgs& args) {
  MatmulCall call = ProductCall(op, args);
  call.bf16 = rounding == Precision::kBf16;
  call.tf32 = rounding != Precision::kFp32 && !call.bf16;
  call.a.alignment = AlignmentOf(call.a);
  call.b.alignment = AlignmentOf(call.b);
  call.d.alignment = AlignmentOf(call.d, call.bias);
  ASSIGN_OR_RETURN(call.workspace,
                   workspace_.Reserve(ProductWorkspaceBytes(runtime().info())));
  for (int64_t left = call.batch; left > 0; left -= kMaxBatch) {
    call.batch = std::min(left, kMaxBatch);
    absl::Status status = runtime().Matmul(stream_.get(), call);
    if (absl::IsUnimplemented(status) && (call.bf16 || call.tf32)) {
      // A T4 has no tensor cores for these, and plain fp32 beats our kernel.
      call.bf16 = call.tf32 = false;
      status = runtime().Matmul(stream_.get(), call);
    }
    if (absl::IsUnimplemented(status)) {
      // Our kernel starts over, which is safe: only a lone product accumulates.
      notices_.Add(Declined("product", op.depth, op.width, status));
      Instruction ours = op;
      ours.items = op.count * op.lines * op.width;
      return Spread(ours, args);
    }
    RETURN_IF_ERROR(status);
    for (Matrix* m : {&call.a, &call.b, &call.d}) {
      m->data = static_cast<float*>(m->data) + call.batch * m->batch_stride;
    }
  }
  return absl::OkStatus();
}

absl::Status Queue::Convolve(const Instruction& op, bool tf32,
                             const KernelArgs& args) {
  ASSIGN_OR_RETURN(Dnn * handle, dnn());
  const ConvolutionProblem problem = ConvolutionOf(op, args.rows, tf32);
  const absl::Status status = [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const DnnPlans::Choice choice, plans_->Choose(problem));
    ASSIGN_OR_RETURN(const Workspace workspace,
                     workspace_.Reserve(choice.workspace_bytes));
    return handle->Convolve(problem, choice.algorithm, DataOf(op, args),
                            workspace);
  }();
  if (!absl::IsUnimplemented(status)) return status;
  plans_->Decline(problem, status);
  notices_.Add(Declined("convolution", op.windows.height.kernel,
                        op.windows.width.kernel, status));
  return Spread(op, args);
}

absl::Status Queue::Pool(const Instruction& op, const KernelArgs& args) {
  ASSIGN_OR_RETURN(Dnn * handle, dnn());
  const PoolProblem problem = PoolOf(op, args.rows);
  float* x = AddressOf(op.in[0], args);
  float* y = AddressOf(op.out[0], args);
  if (problem.backward) std::swap(x, y);
  const absl::Status status = handle->Pool(problem, x, y);
  if (!absl::IsUnimplemented(status)) return status;
  notices_.Add(Declined("pool", op.windows.height.kernel,
                        op.windows.width.kernel, status));
  return Spread(op, args);
}

absl::Status Queue::Attend(const Instruction& op, const KernelArgs& args) {
  ASSIGN_OR_RETURN(Dnn * handle, dnn());
  const AttentionProblem problem{args.rows, op.count, op.lines, op.depth,
                                 op.width};
  ASSIGN_OR_RETURN(const int64_t bytes, handle->PlanAttention(problem));
  ASSIGN_OR_RETURN(const Workspace workspace, workspace_.Reserve(bytes));
  return handle->Attend(
      problem,
      {AddressOf(op.in[0], args), AddressOf(op.in[1], args),
       AddressOf(op.in[2], args), AddressOf(op.out[0], args), op.scalar},
      workspace);
}

}  // namespace reflexd::cuda
