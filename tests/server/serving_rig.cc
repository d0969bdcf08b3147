#include "tests/server/serving_rig.h"

#include "core/cpu/cpu_backend.h"
#include "core/layers/standardize.h"

namespace reflexd {

PendingStep::PendingStep(std::vector<Row> rows, const StepOptions& options)
    : rows_(std::move(rows)), resets_(new bool[rows_.size()]) {
  StepRequest& request = job.request;
  for (const Row& row : rows_) {
    resets_[request.sessions.size()] = row.reset;
    request.sessions.emplace_back(row.session);
    request.states.emplace_back(row.state);
    marks_.push_back(row.mark);
    values_.insert(values_.end(), row.input.begin(), row.input.end());
    if (row.step) steps_.push_back(*row.step);
  }
  request.inputs = {{.values = values_}};
  request.steps = steps_;
  request.resets = absl::MakeConstSpan(resets_.get(), rows_.size());
  request.marks = marks_;
  request.owner = options.owner;
  request.channel = options.channel;
  request.opens_only_at_reset = options.sequence;
  request.order_stands_for_numbers = options.sequence;
  request.return_states = true;
  request.version = options.version;
  request.partial = options.partial;
  request.explore = options.explore;
  request.noise_key = options.noise_key;
  request.deadline = options.deadline;
  // The promise outlives this object, which the waiter may destroy at once.
  job.done = [this] { std::shared_ptr(answered_)->set_value(); };
}

const absl::Status& PendingStep::status(size_t row) const {
  return job.refused() ? status() : result().rows[row].refusal.status;
}

std::vector<float> PendingStep::action(size_t row) const {
  Must(status(row));
  const size_t size = result().outputs[0].size() / rows_.size();
  const float* first = result().outputs[0].data() + row * size;
  return {first, first + size};
}

std::unique_ptr<PendingStep> StepOn(Stepper& stepper, std::vector<Row> rows,
                                    const StepOptions& options) {
  auto step = std::make_unique<PendingStep>(std::move(rows), options);
  step->Submit(stepper);
  step->Wait();
  return step;
}

Graph TinyPolicy(uint64_t seed) {
  Random random(seed);
  GraphBuilder builder;
  const ValueId input = Must(builder.AddInput("input", {3}));
  const ValueId doubled = Must(
      builder.AddNode({.name = "doubled",
                       .layer = std::make_shared<Standardize>(),
                       .inputs = {input},
                       .parameters = {{"mean", Tensor::Filled({3}, 0)},
                                      {"precision", Tensor::Filled({3}, 2)}}}));
  const ValueId memory =
      AddRandomNode(builder, "gru", GruLayer(5), doubled, random);
  Must(builder.AddOutput(
      "output", AddRandomNode(builder, "head", DenseLayer(2), memory, random)));
  Must(builder.AddOutput("doubled", doubled));
  return Must(std::move(builder).Build());
}

std::vector<float> ActionAfter(const Graph& graph,
                               const std::vector<std::vector<float>>& episode) {
  Tensor input{{std::ssize(episode), 1, std::ssize(episode[0])}, {}};
  for (const std::vector<float>& step : episode) {
    input.values.insert(input.values.end(), step.begin(), step.end());
  }
  const Tensor output = RunOn(*Must(NewCpuBackend()), graph, {input})[0];
  return {output.values.end() - output.shape[2], output.values.end()};
}

}  // namespace reflexd
