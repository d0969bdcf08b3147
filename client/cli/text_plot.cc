#include "client/cli/text_plot.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

namespace reflexd::cli {

std::vector<std::string> TextPlot::Lines() const {
  const double lowest = std::ranges::min(points, {}, &Point::y).y;
  const double highest = std::ranges::max(points, {}, &Point::y).y;
  const auto scaled = [&](double y) {
    return logarithmic && lowest > 0 ? std::log(y) : y;
  };
  const double span = std::max(scaled(highest) - scaled(lowest), 1e-12);
  const auto cell = [](double place, int64_t cells) {
    return std::clamp<int64_t>(
        std::lround(place * static_cast<double>(cells - 1)), 0, cells - 1);
  };

  std::vector<std::string> lines(kHeight, std::string(kWidth, ' '));
  for (const Point& point : points) {
    lines[cell((scaled(highest) - scaled(point.y)) / span, kHeight)]
         [cell(point.x, kWidth)] = point.mark;
  }
  for (int i = 0; i < kHeight; ++i) {
    const bool edge = i == 0 || i == kHeight - 1;
    lines[i] = absl::StrFormat(
        "%10s |%s",
        edge ? absl::StrFormat("%.3g", i == 0 ? highest : lowest) : "",
        absl::StripTrailingAsciiWhitespace(lines[i]));
  }
  lines.push_back(
      absl::StrFormat("%10s +%s", legend, std::string(kWidth, '-')));
  return lines;
}

}  // namespace reflexd::cli
