#include "core/plan/reference.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/ops/reference.h"
#include "core/plan/host_engine.h"
#include "core/plan/lower.h"
#include "core/plan/slab_share.h"

namespace reflexd {
namespace {

using ops::Buffer;
using ops::BufferId;

class ReferenceLane final : public Lane {
 public:
  ReferenceLane(const ops::Program& program, HostSlab& slab)
      : program_(program), stretches_(ops::StretchesOf(program)), slab_(slab) {
    for (const Buffer& buffer : program.buffers) {
      values_.emplace_back(buffer.data == nullptr ? buffer.size : 0);
    }
  }

  absl::Status Start(const Batch& batch) override {
    for (size_t id = 0; id < values_.size(); ++id) {
      const Buffer& buffer = program_.buffers[id];
      if (buffer.kind != Buffer::Kind::kNormalizers) continue;
      std::copy_n(&batch.normalizers->values[buffer.offset], buffer.size,
                  values_[id].begin());
    }
    for (int64_t row = 0; row < batch.rows; ++row) {
      Load(batch, row);
      ops::ForEachOpRun(stretches_, [&](size_t i) {
        const ops::Op& op = program_.ops[i];
        ops::RunReference(op.primitive,
                          {1, Arguments(op.inputs), Arguments(op.outputs)});
      });
      batch.finite[row] = Store(batch, row) ? 1 : 0;
    }
    CopyWantedStates(slab_, batch);
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }

 private:
  std::vector<ops::Argument> Arguments(const std::vector<BufferId>& ids) {
    std::vector<ops::Argument> arguments;
    for (const BufferId id : ids) {
      const Buffer& buffer = program_.buffers[id];
      // Serving writes to no constant.
      arguments.push_back({buffer.data == nullptr
                               ? values_[id].data()
                               : const_cast<float*>(buffer.data->values.data()),
                           buffer.size, buffer.shared()});
    }
    return arguments;
  }

  void Load(const Batch& batch, int64_t row) {
    for (size_t i = 0; i < program_.inputs.size(); ++i) {
      std::vector<float>& value = values_[program_.inputs[i]];
      batch.inputs[i].row(row, value.size()).CopyTo(value.data());
    }
    for (const ops::Draw& draw : program_.draws) {
      std::vector<float>& value = values_[draw.buffer];
      DrawRows(draw, std::ssize(value), batch, row, 1, value.data());
    }
    size_t offset = 0;
    for (const ops::Carry& state : program_.states) {
      std::vector<float>& value = values_[state.current];
      std::copy_n(slab_.row(batch.from[row]) + offset, value.size(),
                  value.begin());
      offset += value.size();
    }
  }

  // Returns whether everything stored is finite.
  bool Store(const Batch& batch, int64_t row) {
    bool finite = std::ranges::none_of(program_.guards, [&](BufferId guard) {
      return FindNonFinite(values_[guard]).has_value();
    });
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      const std::vector<float>& value = values_[program_.outputs[i]];
      std::ranges::copy(value, batch.outputs[i] + row * value.size());
      finite = finite && !FindNonFinite(value);
    }
    size_t offset = 0;
    for (const ops::Carry& state : program_.states) {
      const std::vector<float>& value = values_[state.next];
      std::ranges::copy(value, slab_.row(batch.to[row]) + offset);
      offset += value.size();
      finite = finite && !FindNonFinite(value);
    }
    return finite;
  }

  const ops::Program& program_;
  const std::vector<ops::Stretch> stretches_;
  HostSlab& slab_;
  std::vector<std::vector<float>> values_;  // For each buffer but constants.
};

class ReferenceEngine final : public HostEngine {
 public:
  absl::Status Run(const ops::Primitive& primitive,
                   const ops::Invocation& call) override {
    ops::RunReference(primitive, call);
    return absl::OkStatus();
  }

  absl::Status Update(const WeightUpdate& update) override {
    for (int64_t i = 0; i < update.size; ++i) {
      update.Apply(
          i, [](const float* from) { return *from; },
          [](float* to, float value) { *to = value; });
    }
    return absl::OkStatus();
  }
};

class ReferenceExecutable final : public Executable {
 public:
  ReferenceExecutable(std::shared_ptr<const Plan> plan, ops::Program program,
                      std::shared_ptr<HostSlab> slab)
      : plan_(std::move(plan)),
        program_(std::move(program)),
        slab_(std::move(slab)) {}

  const Plan& plan() const override { return *plan_; }
  Slab& slab() override { return *slab_; }
  int64_t bytes() const override { return slab_.bytes(); }

  absl::StatusOr<std::unique_ptr<Lane>> NewLane() override {
    int64_t size = 0;
    for (const Buffer& buffer : program_.buffers) {
      if (!buffer.shared()) size += buffer.size;
    }
    if (size > kMaxArenaSize) {
      return Invalid("one row passes through %d values; the limit is %d", size,
                     kMaxArenaSize);
    }
    return std::make_unique<ReferenceLane>(program_, *slab_);
  }

 private:
  std::shared_ptr<const Plan> plan_;
  ops::Program program_;
  SlabShare<HostSlab> slab_;
};

class ReferenceBackend final : public Backend {
 public:
  std::string description() const override { return "reference"; }
  int concurrency() const override { return 1; }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      std::shared_ptr<const Plan> plan,
      const CompileOptions& options) override {
    ASSIGN_OR_RETURN(auto slab, SlabShare<HostSlab>::Find(*plan, options, [&] {
                       return HostSlab::Create(plan->initial_state);
                     }));
    ASSIGN_OR_RETURN(Lowered lowered,
                     LowerGraph(*plan->graph,
                                {.explores = plan->acting == Acting::kExploring,
                                 .may_draw = true,
                                 .loops = Loops::kRepeated}));
    return std::make_unique<ReferenceExecutable>(
        std::move(plan), std::move(lowered.program), std::move(slab));
  }

  absl::StatusOr<std::unique_ptr<Engine>> NewEngine() override {
    return std::make_unique<ReferenceEngine>();
  }
};

}  // namespace

std::unique_ptr<Backend> NewReferenceBackend() {
  return std::make_unique<ReferenceBackend>();
}

}  // namespace reflexd
