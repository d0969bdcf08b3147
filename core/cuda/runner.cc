#include "core/cuda/runner.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace reflexd::cuda {
namespace {

using Arguments = absl::Span<const ops::Argument>;

// A graph takes memory for each launch in it. A job has a few routines for each
// shape of batch, and few shapes.
constexpr int64_t kMostRecordedLaunches = 1 << 15;
constexpr size_t kMostRoutines = 256;

int64_t Bytes(int64_t floats) { return floats * int64_t{sizeof(float)}; }

int64_t TotalSize(const ops::Argument& x, int64_t rows) {
  return x.size * (x.shared ? 1 : rows);
}

template <typename... Kinds>
bool IsAnyOf(const ops::Primitive& primitive) {
  return (std::holds_alternative<Kinds>(primitive) || ...);
}

bool MayUseDnn(const ops::Primitive& primitive) {
  return IsAnyOf<ops::Convolution, ops::ConvolutionInputGradient,
                 ops::ConvolutionWeightGradient, ops::Pool, ops::PoolGradient,
                 ops::BatchNorm, ops::BatchNormGradient>(primitive);
}

bool IsAligned(const ops::Argument& x) {
  return reinterpret_cast<uintptr_t>(x.data) % kDnnAlignment == 0;
}

std::vector<Operand> OperandsOf(Arguments arguments) {
  std::vector<Operand> operands;
  for (const ops::Argument& x : arguments) {
    operands.push_back(
        {Home::kMemory, static_cast<int>(x.row_stride()), 0, x.data});
  }
  return operands;
}

// A sum over the lines of all rows, as that over one long row.
std::optional<ops::Primitive> AsOneRow(const ops::Primitive& primitive,
                                       int64_t rows) {
  if (const auto* sum = std::get_if<ops::SumRows>(&primitive)) {
    return ops::SumRows{sum->lines * rows, sum->width};
  }
  if (const auto* gradient =
          std::get_if<ops::DenseWeightGradient>(&primitive)) {
    ops::DenseWeightGradient all = *gradient;
    all.of.lines *= rows;
    return all;
  }
  return std::nullopt;
}

// All lines are the pixels of one image, as cuDNN limits the number of images.
BatchNormCall NormCall(const ops::BatchNorm& op, const ops::Invocation& call) {
  return {.tensor = Nhwc(1, call.rows * op.lines, 1, op.width),
          .epsilon = op.epsilon,
          .x = call.inputs[0].data,
          .scale = call.inputs[1].data};
}

absl::Status Normalize(Dnn& dnn, const ops::BatchNorm& op,
                       const ops::Invocation& call) {
  BatchNormCall norm = NormCall(op, call);
  norm.bias = call.inputs[2].data;
  norm.y = call.outputs[0].data;
  norm.mean = call.outputs[1].data;
  norm.inverse_deviation = call.outputs[2].data;
  norm.average_factor = op.momentum;
  norm.running_mean = call.outputs[3].data;
  norm.running_variance = call.outputs[4].data;
  return dnn.BatchNormForward(norm);
}

absl::Status Normalize(Dnn& dnn, const ops::BatchNormGradient& op,
                       const ops::Invocation& call) {
  BatchNormCall norm = NormCall(op.of, call);
  norm.mean = call.inputs[2].data;
  norm.inverse_deviation = call.inputs[3].data;
  norm.dy = call.inputs[4].data;
  norm.dx = call.outputs[0].data;
  norm.dscale = call.outputs[1].data;
  norm.dbias = call.outputs[2].data;
  return dnn.BatchNormBackward(norm);
}

absl::Status CheckSize(int64_t size, int64_t rows) {
  if (size <= kMaxOperandSize / rows) return absl::OkStatus();
  return Invalid(
      "a GPU takes at most %d numbers in one value, and %d rows of %d are "
      "more; use fewer rows or steps at once",
      kMaxOperandSize, rows, size);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Runner>> Runner::Create(Device& device,
                                                       Notices& notices) {
  constexpr Urgency kUrgency = Urgency::kYielding;
  std::unique_ptr<Runner> runner(new Runner(device, notices));
  ASSIGN_OR_RETURN(Stream stream, device.NewStream(kUrgency));
  // A handle of its own keeps cuDNN's recurrent work apart from the steps.
  runner->queue_ =
      std::make_unique<Queue>(device, runner->held_, notices, std::move(stream),
                              std::make_shared<DnnPlans>(device, kUrgency));
  return runner;
}

Runner::~Runner() {
  if (queue_ != nullptr) Wait().IgnoreError();
}

absl::StatusOr<Memory> Runner::Allocate(int64_t floats) {
  return device_.Allocate(Bytes(std::max<int64_t>(floats, 1)), held_);
}

absl::Status Runner::Write(absl::Span<const float> from, float* to) {
  if (from.empty()) return absl::OkStatus();
  return device_.Write(queue_->stream(), to, from.data(),
                       Bytes(std::ssize(from)));
}

absl::Status Runner::Read(const float* from, absl::Span<float> to) {
  if (to.empty()) return Wait();
  return device_.Read(queue_->stream(), to.data(), from, Bytes(std::ssize(to)));
}

absl::Status Runner::Copy(const float* from, int64_t floats, float* to) {
  if (floats == 0) return absl::OkStatus();
  return Submit(/*to_library=*/false, [&] {
    return device_.runtime().CopyOnDevice(queue_->stream().get(), to, from,
                                          Bytes(floats));
  });
}

absl::Status Runner::Zero(float* to, int64_t floats) {
  if (floats == 0) return absl::OkStatus();
  return Submit(/*to_library=*/false, [&] {
    return device_.runtime().Zero(queue_->stream().get(), to, Bytes(floats));
  });
}

absl::Status Runner::Wait() { return device_.Wait(queue_->stream()); }

absl::Status Runner::Submit(bool to_library,
                            absl::FunctionRef<absl::Status()> calls) {
  ++submitted_;
  if (capturing_ != nullptr) return calls();
  if (to_library) return device_.Exclusively(calls);
  RETURN_IF_ERROR(device_.health());
  // A launch blocks while the stream's queue is full.
  return device_.Check(device_.Watched(calls));
}

absl::Status Runner::Update(const WeightUpdate& update) {
  if (update.size == 0) return absl::OkStatus();
  return Submit(/*to_library=*/false, [&] { return queue_->Update(update); });
}

absl::Status Runner::Repeat(const Routine& routine, uint64_t key,
                            absl::FunctionRef<absl::Status()> calls) {
  const auto known = recordings_.find(routine);
  if (known != recordings_.end() && known->second.graph != nullptr) {
    const Stream& stream = queue_->stream();
    if (known->second.draws_noise) {
      RETURN_IF_ERROR(
          device_.Write(stream, noise_key_.get(), &key, sizeof(key)));
    }
    return Submit(/*to_library=*/false, [&] {
      return device_.runtime().LaunchGraph(stream.get(),
                                           known->second.graph.get());
    });
  }
  const int64_t before = submitted_;
  RETURN_IF_ERROR(calls());
  const int64_t launches = submitted_ - before;
  if (launches < 2 || launches > kMostRecordedLaunches ||
      (recordings_.size() == kMostRoutines && !recordings_.contains(routine))) {
    return absl::OkStatus();
  }
  Recording& recording = recordings_[routine];
  if (recording.runs == 2 || ++recording.runs < 2) return absl::OkStatus();
  // The work is done, so a capture that fails costs only speed.
  if (const absl::Status status = Record(recording, calls); !status.ok()) {
    notices_.Add(absl::StrFormat(
        "a pass runs launch by launch, not as a graph (%s)", status.message()));
  }
  return device_.health();
}

absl::Status Runner::Record(Recording& recording,
                            absl::FunctionRef<absl::Status()> calls) {
  if (noise_key_ == nullptr) {
    ASSIGN_OR_RETURN(noise_key_, device_.Allocate(sizeof(uint64_t), held_));
  }
  capturing_ = &recording;
  absl::StatusOr<CapturedGraph> graph =
      device_.Capture(queue_->stream(), calls);
  capturing_ = nullptr;
  ASSIGN_OR_RETURN(recording.graph, std::move(graph));
  return absl::OkStatus();
}

absl::Status Runner::Forget() {
  RETURN_IF_ERROR(Wait());
  recordings_.clear();
  return absl::OkStatus();
}

absl::Status Runner::WithDnn(absl::FunctionRef<absl::Status(Dnn&)> calls) {
  return Submit(/*to_library=*/true, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(Dnn * dnn, queue_->dnn());
    return calls(*dnn);
  });
}

absl::Status Runner::Run(const ops::Primitive& primitive,
                         const ops::Invocation& call) {
  if (call.rows == 0) return absl::OkStatus();
  bool aligned = true;
  for (const Arguments arguments : {call.inputs, call.outputs}) {
    for (const ops::Argument& x : arguments) {
      RETURN_IF_ERROR(CheckSize(x.size, x.shared ? 1 : call.rows));
      aligned &= IsAligned(x);
    }
  }
  RETURN_IF_ERROR(aligned || !MayUseDnn(primitive)
                      ? RunInPlace(primitive, call)
                      : RunAligned(primitive, call));
  for (Scratch* scratch : {&values_, &aligned_, &queue_->workspace()}) {
    if (!scratch->has_older()) continue;
    RETURN_IF_ERROR(Forget());
    scratch->Trim();
  }
  return absl::OkStatus();
}

absl::Status Runner::RunAligned(const ops::Primitive& primitive,
                                const ops::Invocation& call) {
  std::vector<ops::Argument> all(call.inputs.begin(), call.inputs.end());
  all.insert(all.end(), call.outputs.begin(), call.outputs.end());
  int64_t floats = 0;
  for (const ops::Argument& x : all) {
    if (!IsAligned(x)) floats += AlignedSize(TotalSize(x, call.rows));
  }
  ASSIGN_OR_RETURN(const Workspace room, aligned_.Reserve(Bytes(floats)));
  auto* next = static_cast<float*>(room.address);
  for (size_t i = 0; i < all.size(); ++i) {
    ops::Argument& x = all[i];
    if (IsAligned(x)) continue;
    const int64_t size = TotalSize(x, call.rows);
    // A shared result may be one that is added to.
    if (i < call.inputs.size() || x.shared) {
      RETURN_IF_ERROR(Copy(x.data, size, next));
    }
    x.data = std::exchange(next, next + AlignedSize(size));
  }
  const Arguments outputs = Arguments(all).subspan(call.inputs.size());
  RETURN_IF_ERROR(RunInPlace(
      primitive, {call.rows, Arguments(all).first(call.inputs.size()), outputs,
                  call.key}));
  for (size_t i = 0; i < outputs.size(); ++i) {
    const ops::Argument& y = call.outputs[i];
    if (IsAligned(y)) continue;
    RETURN_IF_ERROR(Copy(outputs[i].data, TotalSize(y, call.rows), y.data));
  }
  return absl::OkStatus();
}

absl::Status Runner::RunInPlace(const ops::Primitive& primitive,
                                const ops::Invocation& call) {
  if (const auto* norm = std::get_if<ops::BatchNorm>(&primitive)) {
    return WithDnn([&](Dnn& dnn) { return Normalize(dnn, *norm, call); });
  }
  if (const auto* norm = std::get_if<ops::BatchNormGradient>(&primitive)) {
    return WithDnn([&](Dnn& dnn) { return Normalize(dnn, *norm, call); });
  }
  const std::optional<ops::Primitive> one_row = AsOneRow(primitive, call.rows);
  return RunInstructions(
      {one_row ? 1 : call.rows, call.inputs, call.outputs, call.key},
      [&](Assembler& assembler, auto in, auto out) {
        return assembler.Add(one_row ? *one_row : primitive, in, out);
      });
}

absl::Status Runner::Attend(const AttentionShape& shape,
                            const ops::Invocation& call) {
  return RunInstructions(call, [&](Assembler& assembler, auto in, auto out) {
    assembler.AddAttention(shape, in, out[0]);
    return absl::OkStatus();
  });
}

absl::Status Runner::RunInstructions(const ops::Invocation& call,
                                     Assemble assemble) {
  Assembler assembler({Kernel::kSpread});
  RETURN_IF_ERROR(
      assemble(assembler, OperandsOf(call.inputs), OperandsOf(call.outputs)));
  ASSIGN_OR_RETURN(Program program, std::move(assembler).Finish());
  for (const Instruction& op : program.instructions) {
    RETURN_IF_ERROR(CheckSize(op.out[0].stride, call.rows));
  }
  ASSIGN_OR_RETURN(const Workspace values,
                   values_.Reserve(Bytes(program.values_size * call.rows)));
  const auto rows = static_cast<int>(call.rows);
  KernelArgs args{.rows = rows,
                  .capacity = rows,
                  .arena = static_cast<float*>(values.address)};
  for (Instruction& op : program.instructions) {
    op.key = call.key;
    if (op.code == Code::kNoise && capturing_ != nullptr) {
      capturing_->draws_noise = true;
      args.noise_key = static_cast<const uint64_t*>(noise_key_.get());
    }
    RETURN_IF_ERROR(Submit(op.site == Site::kLibrary, [&] {
      return queue_->Enqueue(op, precision_, args);
    }));
  }
  return absl::OkStatus();
}

}  // namespace reflexd::cuda
