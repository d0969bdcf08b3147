#include "server/observe/metrics_server.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <exception>
#include <limits>
#include <thread>

#include "absl/strings/str_format.h"
#include "core/base/mutex.h"

namespace reflexd {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;

class Scrape final : public MetricSink {
 public:
  void AddCounter(const char* name, const char* help, const Labels& labels,
                  int64_t value) override {
    Add(name, help, MetricType::Counter, labels).counter.value =
        static_cast<double>(value);
  }

  void AddGauge(const char* name, const char* help, const Labels& labels,
                double value) override {
    Add(name, help, MetricType::Gauge, labels).gauge.value = value;
  }

  void AddHistogram(const char* name, const char* help, const Labels& labels,
                    const Histogram& value) override {
    auto& histogram = Add(name, help, MetricType::Histogram, labels).histogram;
    histogram.sample_sum = value.sum();
    for (size_t i = 0; i < value.buckets(); ++i) {
      histogram.sample_count += value.count(i);
      histogram.bucket.push_back(
          {histogram.sample_count,
           i + 1 < value.buckets() ? value.bound(i)
                                   : std::numeric_limits<double>::infinity()});
    }
  }

  std::vector<MetricFamily> families;

 private:
  prometheus::ClientMetric& Add(const char* name, const char* help,
                                MetricType type, const Labels& labels) {
    auto family = std::ranges::find(families, name, &MetricFamily::name);
    if (family == families.end()) {
      family = families.insert(family, {name, help, type, {}});
    }
    prometheus::ClientMetric& metric = family->metric.emplace_back();
    for (const auto& [key, text] : labels) metric.label.push_back({key, text});
    return metric;
  }
};

class Collector final : public prometheus::Collectable {
 public:
  explicit Collector(std::function<void(MetricSink&)> collect)
      : collect_(std::move(collect)) {}

  std::vector<MetricFamily> Collect() const override {
    Scrape scrape;
    const MutexLock lock(mutex_);
    if (collect_) collect_(scrape);
    return std::move(scrape.families);
  }

  void Disconnect() {
    const MutexLock lock(mutex_);
    collect_ = nullptr;
  }

 private:
  mutable Mutex mutex_;
  std::function<void(MetricSink&)> collect_ ABSL_GUARDED_BY(mutex_);
};

class Exposer final : public MetricsServer {
 public:
  Exposer(const std::string& address, std::function<void(MetricSink&)> collect)
      : collector_(std::make_shared<Collector>(std::move(collect))),
        exposer_(std::make_unique<prometheus::Exposer>(
            std::vector<std::string>{"listening_ports", address, "num_threads",
                                     "2", "request_timeout_ms", "2000"})) {
    exposer_->RegisterCollectable(collector_);
  }

  ~Exposer() override {
    collector_->Disconnect();
    // Its HTTP server takes two seconds to stop, which no exit should wait for.
    std::thread([exposer = std::move(exposer_),
                 collector = std::move(collector_)]() mutable {
      exposer.reset();
    }).detach();
  }

  int port() const override { return exposer_->GetListeningPorts().front(); }

 private:
  std::shared_ptr<Collector> collector_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(
    const std::string& address, std::function<void(MetricSink&)> collect) {
  try {
    return std::make_unique<Exposer>(address, std::move(collect));
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrFormat(
        "cannot serve metrics on %s: %s", address, error.what()));
  }
}

}  // namespace reflexd
