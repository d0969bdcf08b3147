#include "server/sessions/recorder.h"

#include <utility>

namespace reflexd {
namespace {

int64_t BytesIn(const Recorder::Row& row) {
  return static_cast<int64_t>(sizeof(row) + 64 + row.owner.size() +
                              row.session.size() +
                              row.values.size() * sizeof(float));
}

Recorder::Ports PortsOf(const Version& version) {
  const Graph& graph = version.graph();
  Recorder::Ports ports{.recurrent = version.recurrent()};
  for (const auto* side : {&graph.inputs(), &graph.outputs()}) {
    for (const Port& port : *side)
      ports.all.push_back({port.name, graph.shape(port.value)});
  }
  return ports;
}

}  // namespace

void Recorder::SetLimit(uint64_t rows) {
  limit_ = rows;
  const MutexLock lock(mutex_);
  Trim();
}

void Recorder::Trim() {
  while (rows_.size() > limit_ || bytes_ > kMaxRecordingBytes) {
    bytes_ -= BytesIn(*rows_.front());
    rows_.pop_front();
  }
}

void Recorder::Observe(const StepJob& job) {
  if (!on()) return;
  const Version& version = *job.result.versions.front();
  const Plan& plan = version.plan();
  const MutexLock lock(mutex_);
  if (std::exchange(ports_version_, version.number()) != version.number()) {
    Ports ports = PortsOf(version);
    if (ports_ == nullptr || *ports_ != ports)
      ports_ = std::make_shared<const Ports>(std::move(ports));
  }
  for (size_t i = 0; i < job.size(); ++i) {
    const RowResult& step = job.result.rows[i];
    if (!step.runs()) continue;
    Row row{ports_,
            std::string(job.request.owner),
            std::string(job.request.sessions[i]),
            step.step,
            step.version->number(),
            step.started};
    row.values.reserve(plan.input_size() + plan.output_size());
    const auto append = [&](const float* all, int64_t size) {
      row.values.insert(row.values.end(), all + i * size, all + (i + 1) * size);
    };
    for (size_t port = 0; port < plan.inputs.size(); ++port)
      append(job.claims.inputs.ports[port], plan.inputs[port].size);
    for (size_t port = 0; port < plan.outputs.size(); ++port)
      append(job.result.outputs[port].data(), plan.outputs[port].size);
    bytes_ += BytesIn(row);
    rows_.push_back(std::make_shared<const Row>(std::move(row)));
    Trim();
  }
}

Recorder::Rows Recorder::Read() const {
  Rows rows;
  {
    const MutexLock lock(mutex_);
    rows.assign(rows_.begin(), rows_.end());
  }
  if (rows.empty()) return rows;
  const std::shared_ptr<const Ports> latest = rows.back()->ports;
  std::erase_if(rows, [&](const auto& row) {
    return row->ports != latest && *row->ports != *latest;
  });
  return rows;
}

}  // namespace reflexd
