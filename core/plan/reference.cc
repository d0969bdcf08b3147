#include "core/plan/reference.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/layers/standardize.h"

namespace reflexd {
namespace {

class ReferenceLane final : public Lane {
 public:
  ReferenceLane(const Plan& plan, HostSlab& slab)
      : graph_(*plan.graph),
        slab_(slab),
        normalizers_(plan.normalizers.values.size()) {
    for (const Value& value : graph_.values()) {
      values_.emplace_back(ElementCount(value.shape));
    }
    const float* next_normalizer = normalizers_.data();
    for (const Node& node : graph_.nodes()) {
      RowOperands& row = operands_.emplace_back();
      for (const ValueId input : node.inputs) {
        row.inputs.emplace_back(values_[input]);
        row.input_shapes.push_back(graph_.shape(input));
      }
      for (const ValueId output : node.outputs) {
        row.outputs.emplace_back(values_[output]);
      }
      for (const Parameter& parameter : node.parameters) {
        auto& values = row.parameters.emplace_back(parameter.tensor->values);
        if (node.layer->type() == Standardize::kType) {
          values = {next_normalizer, values.size()};
          next_normalizer += values.size();
        }
      }
    }
  }

  absl::Status Start(const Batch& batch) override {
    std::ranges::copy(batch.normalizers->values, normalizers_.begin());
    for (int64_t row = 0; row < batch.rows; ++row) {
      Load(batch, row);
      for (size_t i = 0; i < operands_.size(); ++i) {
        graph_.nodes()[i].layer->Forward(operands_[i]);
      }
      batch.finite[row] = Store(batch, row) ? 1 : 0;
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }

 private:
  void Load(const Batch& batch, int64_t row) {
    for (size_t i = 0; i < graph_.inputs().size(); ++i) {
      std::vector<float>& value = values_[graph_.inputs()[i].value];
      std::copy_n(batch.inputs[i] + row * value.size(), value.size(),
                  value.begin());
    }
    size_t offset = 0;
    for (const State& state : graph_.states()) {
      std::vector<float>& value = values_[state.current];
      std::copy_n(slab_.row(batch.from[row]) + offset, value.size(),
                  value.begin());
      offset += value.size();
    }
  }

  // Returns whether everything stored is finite.
  bool Store(const Batch& batch, int64_t row) {
    bool finite = true;
    for (size_t i = 0; i < graph_.outputs().size(); ++i) {
      const std::vector<float>& value = values_[graph_.outputs()[i].value];
      std::ranges::copy(value, batch.outputs[i] + row * value.size());
      finite = finite && !FindNonFinite(value);
    }
    size_t offset = 0;
    for (const State& state : graph_.states()) {
      const std::vector<float>& value = values_[state.next];
      std::ranges::copy(value, slab_.row(batch.to[row]) + offset);
      offset += value.size();
      finite = finite && !FindNonFinite(value);
    }
    return finite;
  }

  const Graph& graph_;
  HostSlab& slab_;
  std::vector<float> normalizers_;
  std::vector<std::vector<float>> values_;
  std::vector<RowOperands> operands_;  // For each node; views of the above.
};

class ReferenceExecutable final : public Executable {
 public:
  ReferenceExecutable(std::shared_ptr<const Plan> plan,
                      std::unique_ptr<HostSlab> slab)
      : plan_(std::move(plan)), slab_(std::move(slab)) {}

  const Plan& plan() const override { return *plan_; }
  Slab& slab() override { return *slab_; }
  int64_t bytes() const override { return slab_->bytes(); }

  absl::StatusOr<std::unique_ptr<Lane>> NewLane() override {
    int64_t size = 0;
    for (const Value& value : plan_->graph->values()) {
      size += ElementCount(value.shape);
    }
    if (size > kMaxArenaSize) {
      return Invalid("one row passes through %d values; the limit is %d", size,
                     kMaxArenaSize);
    }
    return std::make_unique<ReferenceLane>(*plan_, *slab_);
  }

 private:
  std::shared_ptr<const Plan> plan_;
  std::unique_ptr<HostSlab> slab_;
};

class ReferenceBackend final : public Backend {
 public:
  std::string description() const override { return "reference"; }
  int concurrency() const override { return 1; }

  absl::StatusOr<std::unique_ptr<Executable>> Compile(
      std::shared_ptr<const Plan> plan,
      const CompileOptions& /*options*/) override {
    ASSIGN_OR_RETURN(auto slab, HostSlab::Create(plan->initial_state));
    return std::make_unique<ReferenceExecutable>(std::move(plan),
                                                 std::move(slab));
  }
};

}  // namespace

std::unique_ptr<Backend> NewReferenceBackend() {
  return std::make_unique<ReferenceBackend>();
}

}  // namespace reflexd
