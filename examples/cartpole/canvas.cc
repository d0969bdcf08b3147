#include "examples/cartpole/canvas.h"

#include <cmath>
#include <cstdlib>

#include "absl/strings/str_format.h"

namespace cartpole {
namespace {

int Round(double value) { return static_cast<int>(std::lround(value)); }

// U+2800 plus `dots`, in UTF-8.
std::string Braille(uint8_t dots) {
  return {'\xe2', static_cast<char>(0xa0 | dots >> 6),
          static_cast<char>(0x80 | (dots & 0x3f))};
}

}  // namespace

std::string Paint(Color color, absl::string_view text) {
  const char* no_color = std::getenv("NO_COLOR");
  if (no_color != nullptr && *no_color != '\0') return std::string(text);
  return absl::StrFormat("\x1b[%dm%s\x1b[0m", static_cast<int>(color), text);
}

Canvas::Canvas(int columns, int rows)
    : columns_(columns),
      rows_(rows),
      cells_(static_cast<size_t>(columns) * rows) {}

void Canvas::Dot(int x, int y, Color color) {
  if (x < 0 || x >= 2 * columns_ || y < 0 || y >= 4 * rows_) return;
  constexpr uint8_t kBits[4][2] = {
      {0x40, 0x80}, {0x04, 0x20}, {0x02, 0x10}, {0x01, 0x08}};
  Cell& cell = cells_[(rows_ - 1 - y / 4) * columns_ + x / 2];
  cell.dots |= kBits[y % 4][x % 2];
  cell.color = color;
}

void Canvas::Disc(double x, double y, double radius, Color color) {
  for (int j = Round(y - radius); j <= Round(y + radius); ++j) {
    for (int i = Round(x - radius); i <= Round(x + radius); ++i) {
      if (std::hypot(i - x, j - y) <= radius) Dot(i, j, color);
    }
  }
}

void Canvas::Box(double left, double bottom, double right, double top,
                 Color color) {
  for (int y = Round(bottom); y <= Round(top); ++y) {
    for (int x = Round(left); x <= Round(right); ++x) Dot(x, y, color);
  }
}

void Canvas::Line(double x0, double y0, double x1, double y1, double radius,
                  Color color) {
  const int steps = 1 + Round(2 * std::hypot(x1 - x0, y1 - y0));
  for (int i = 0; i <= steps; ++i) {
    const double along = static_cast<double>(i) / steps;
    Disc(std::lerp(x0, x1, along), std::lerp(y0, y1, along), radius, color);
  }
}

std::vector<std::string> Canvas::Lines() const {
  std::vector<std::string> lines(rows_);
  for (size_t i = 0; i < cells_.size(); ++i) {
    const Cell& cell = cells_[i];
    lines[i / columns_] +=
        cell.dots == 0 ? " " : Paint(cell.color, Braille(cell.dots));
  }
  return lines;
}

}  // namespace cartpole
