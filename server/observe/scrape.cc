#include "server/observe/scrape.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <limits>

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

  void AddSum(const char* name, const char* help, const Labels& labels,
              double value) override {
    Add(name, help, MetricType::Counter, labels).counter.value = value;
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

}  // namespace

std::string ScrapeText(const std::function<void(MetricSink&)>& collect) {
  Scrape scrape;
  collect(scrape);
  return prometheus::TextSerializer().Serialize(scrape.families);
}

}  // namespace reflexd
