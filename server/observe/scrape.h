#pragma once

#include <functional>
#include <string>

#include "server/observe/metrics.h"

namespace reflexd {

// What `collect` reports, in Prometheus's text format.
std::string ScrapeText(const std::function<void(MetricSink&)>& collect);

}  // namespace reflexd
