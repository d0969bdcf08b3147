#pragma once

#include <algorithm>
#include <functional>

#include "reflex/v1/metrics.pb.h"
#include "server/observe/metrics.h"
#include "server/services/convert.h"
#include "server/services/pooled_handlers.h"

namespace reflexd {

// Models.GetMetrics, which is a scrape into a message.
class MetricsHandler final : public Handler, private MetricSink {
 public:
  MetricsHandler(const MetricsSource& collect, WorkQueue& queue)
      : collect_(collect), queue_(queue) {}

  Message& request() override { return request_; }
  void OnRequest(RpcCall& call) override {
    PostCall(queue_, call, [this, &call] {
      collect_(*this);
      call.Reply(response_);
    });
  }

 private:
  void AddCounter(const char* name, const char* /*help*/, const Labels& labels,
                  int64_t value) override {
    Add(name, labels, static_cast<double>(value));
  }
  void AddSum(const char* name, const char* /*help*/, const Labels& labels,
              double value) override {
    Add(name, labels, value);
  }
  void AddGauge(const char* name, const char* /*help*/, const Labels& labels,
                double value) override {
    Add(name, labels, value);
  }
  void AddHistogram(const char* name, const char* /*help*/,
                    const Labels& labels, const Histogram& value) override {
    api::Metric* metric = Add(name, labels, value.sum());
    for (size_t i = 0; metric != nullptr && i < value.buckets(); ++i) {
      metric->add_counts(value.count(i));
      if (i + 1 < value.buckets()) metric->add_bounds(value.bound(i));
    }
  }

  // Null if the request does not ask for it.
  api::Metric* Add(const char* name, const Labels& labels, double value) {
    const auto& names = request_.names();
    if (!names.empty() && std::ranges::find(names, name) == names.end())
      return nullptr;
    api::Metric* metric = response_.add_metrics();
    metric->set_name(name);
    for (const auto& [key, text] : labels)
      (*metric->mutable_labels())[key] = text;
    metric->set_value(value);
    return metric;
  }

  const MetricsSource& collect_;
  WorkQueue& queue_;
  api::GetMetricsRequest request_;
  api::GetMetricsResponse response_;
};

}  // namespace reflexd
