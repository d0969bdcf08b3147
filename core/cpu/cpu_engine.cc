#include "core/cpu/cpu_engine.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/base/give_way.h"
#include "core/cpu/convolution.h"
#include "core/cpu/operations.h"
#include "core/ops/reference.h"
#include "core/plan/host_engine.h"
#include "core/plan/plan.h"

namespace reflexd::cpu {
namespace {

// Calls follow each other closely, so the helpers are mostly awake.
constexpr int64_t kEngineSharedWork = int64_t{1} << 20;

class CpuEngine final : public HostEngine {
 public:
  CpuEngine(const Kernels& kernels, int threads)
      : kernels_(kernels), threads_(threads) {}

  double ScratchBytes(const ops::Primitive& primitive,
                      int64_t rows) const override {
    const auto* op = std::get_if<ops::Convolution>(&primitive);
    if (op == nullptr) return 0;
    const auto padded = static_cast<double>(op->height.reach()) *
                        static_cast<double>(op->width.reach());
    return sizeof(float) * padded * static_cast<double>(op->channels) *
           static_cast<double>(rows);
  }

  absl::Status Run(const ops::Primitive& primitive,
                   const ops::Invocation& call) override {
    GiveWay();
    StartThreads();
    return std::visit([&](const auto& op) { return Do(op, call); }, primitive);
  }

  absl::Status Update(const WeightUpdate& update) override {
    StartThreads();
    constexpr int64_t kLine = kArenaAlignment;
    context_->Split(update.size / kLine, kLine * kWorkPerElement,
                    [&](int64_t first, int64_t end) {
                      kernels_.update_weights(update, first * kLine,
                                              end * kLine);
                    });
    return absl::OkStatus();
  }

 private:
  void StartThreads() {
    if (context_) return;
    context_.emplace(
        Context{kernels_, parallel_for_.emplace(threads_), kEngineSharedWork});
  }

  template <typename P>
  absl::Status Do(const P& op, const ops::Invocation& call) {
    cpu::Run(op, call, *context_);
    return absl::OkStatus();
  }

  // A critic's or an actor's last layer would leave most of a vector's lanes
  // idle. Here they run along its inputs.
  absl::Status Do(const ops::Dense& op, const ops::Invocation& call) {
    if (2 * op.width > kernels_.lanes || op.depth < 2 * kernels_.lanes ||
        op.f.function != Function::kIdentity) {
      cpu::Run(op, call, *context_);
      return absl::OkStatus();
    }
    const auto run = [&](int64_t first, int64_t end) {
      for (int64_t unit = 0; unit < op.width; ++unit) {
        kernels_.dot_lines(
            call.inputs[0].data + first * op.depth, end - first, op.depth,
            call.inputs[1].data + unit * op.depth,
            call.inputs.size() > 2 ? call.inputs[2].data[unit] : 0,
            call.outputs[0].data + first * op.width + unit, op.width);
      }
    };
    context_->Split(call.rows * op.lines, op.depth * op.width, run);
    return absl::OkStatus();
  }

  absl::Status Do(const ops::Convolution& op, const ops::Invocation& call) {
    auto known = convolutions_.find(&op);
    if (known == convolutions_.end()) {
      ASSIGN_OR_RETURN(auto packed, PackedConvolution::Create(op, kernels_));
      known = convolutions_.emplace(&op, std::move(packed)).first;
    }
    PackedConvolution& packed = known->second;
    packed.SetWeights(kernels_, call.inputs[1].data);
    ASSIGN_OR_RETURN(float* scratch,
                     Scratch(call.rows * packed.scratch_per_row()));
    packed.Run(call, *context_, scratch);
    return absl::OkStatus();
  }

  absl::Status Do(const ops::Gates& op, const ops::Invocation& call) {
    return SplitRows(kernels_.gates, op, call);
  }

  absl::Status Do(const ops::GatesGradient& op, const ops::Invocation& call) {
    return SplitRows(kernels_.gates_gradient, op.of, call);
  }

  absl::Status Do(const ops::Cell& op, const ops::Invocation& call) {
    const int64_t width = op.gates.count() * op.gates.hidden;
    ASSIGN_OR_RETURN(float* sums, Scratch(2 * call.rows * width));
    const auto parameters = call.inputs.last(4);
    const ops::Argument operands[] = {{sums, width},
                                      {sums + call.rows * width, width},
                                      call.inputs[call.inputs.size() - 5]};
    for (const int i : {0, 1}) {
      const ops::Argument inputs[] = {call.inputs[i], parameters[i],
                                      parameters[2 + i]};
      cpu::Run(ops::Dense{1, call.inputs[i].size, width},
               {call.rows, inputs, {operands + i, 1}}, *context_);
    }
    return Do(op.gates, {call.rows, operands, call.outputs});
  }

  // Its hash multiplies 64-bit words, which few vector units can.
  static absl::Status Do(const ops::Noise& op, const ops::Invocation& call) {
    ops::RunReference(op, call);
    return absl::OkStatus();
  }

  absl::Status SplitRows(void (*kernel)(const ops::Gates&,
                                        const ops::Invocation&),
                         const ops::Gates& op, const ops::Invocation& call) {
    const int64_t work = call.inputs[0].size * 2 * kWorkPerElement;
    context_->Split(call.rows, work, [&](int64_t first, int64_t end) {
      ops::Argument arguments[8];
      ops::Argument* outputs = std::ranges::copy(call.inputs, arguments).out;
      ops::Argument* last = std::ranges::copy(call.outputs, outputs).out;
      std::for_each(arguments, last,
                    [&](ops::Argument& a) { a.data = a.row(first); });
      kernel(op, {end - first,
                  {arguments, call.inputs.size()},
                  {outputs, call.outputs.size()}});
    });
    return absl::OkStatus();
  }

  absl::StatusOr<float*> Scratch(int64_t floats) {
    if (floats * int64_t{sizeof(float)} > scratch_.bytes()) {
      scratch_ = {};
      ASSIGN_OR_RETURN(scratch_, AlignedBuffer::Allocate(floats));
    }
    return scratch_.data();
  }

  const Kernels& kernels_;
  const int threads_;
  std::optional<ParallelFor> parallel_for_;
  std::optional<Context> context_;
  std::map<const ops::Convolution*, PackedConvolution> convolutions_;
  AlignedBuffer scratch_;
};

}  // namespace

std::unique_ptr<Engine> NewCpuEngine(const Kernels& kernels, int threads) {
  return std::make_unique<CpuEngine>(kernels, threads);
}

}  // namespace reflexd::cpu
