#pragma once

#include <string>
#include <vector>

#include "client/cli/output.h"
#include "client/cli/top_reading.h"

namespace reflexd::cli {

// What happened between two readings, as `top --json` prints it. It lists up to
// `most_robots` robots.
Json TopFigures(const TopReading& before, const TopReading& now,
                size_t most_robots);

// Those figures as tables.
std::vector<std::string> TopLines(const Json& figures);

}  // namespace reflexd::cli
