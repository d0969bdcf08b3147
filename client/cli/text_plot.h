#pragma once

#include <string>
#include <vector>

namespace reflexd::cli {

// A scatter plot in characters, for a terminal.
struct TextPlot {
  static constexpr int kWidth = 60;
  static constexpr int kHeight = 8;

  struct Point {
    double x;  // From 0 at the left edge to 1 at the right.
    double y;
    char mark;
  };
  // Where two share a place, the later one shows. There must be at least one.
  std::vector<Point> points;
  // The scale is linear anyway unless every `y` is above 0.
  bool logarithmic = false;
  // Stands below the scale, in up to ten characters.
  std::string legend;

  // The scale spans the points.
  std::vector<std::string> Lines() const;
};

}  // namespace reflexd::cli
