#include "examples/cartpole/view.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "examples/cartpole/canvas.h"

namespace cartpole {
namespace {

constexpr size_t kSparklineLength = 21;
constexpr int kTextRows = 9;

// The picture's extent and the cart's outline, in metres.
constexpr double kWorldWidth = 2 * (kTrackLimit + 0.35);
constexpr double kWorldHeight = 1.7;
constexpr double kCartHalfWidth = 0.28;
constexpr double kCartBottom = 0.14;
constexpr double kCartTop = 0.34;
constexpr double kDrawnPoleLength = 1.25;

double Degrees(double radians) { return radians * 180 / std::numbers::pi; }

double Microseconds(std::chrono::nanoseconds time) {
  return std::chrono::duration<double, std::micro>(time).count();
}

std::vector<std::string> DrawWorld(const Scene& scene, Screen::Size size) {
  const double dots_per_metre =
      std::clamp(std::min(2 * (size.columns - 2) / kWorldWidth,
                          4 * (size.rows - kTextRows - 2) / kWorldHeight),
                 4.0, 40.0);
  const auto x = [&](double metres) {
    return (metres + kWorldWidth / 2) * dots_per_metre;
  };
  // The ground has the bottom row of characters to itself.
  const auto y = [&](double metres) { return 4 + metres * dots_per_metre; };
  Canvas canvas(static_cast<int>(x(kWorldWidth / 2) / 2),
                static_cast<int>(y(kWorldHeight) / 4) + 1);

  const double track_end = kTrackLimit + kCartHalfWidth;
  canvas.Box(x(-track_end), 3, x(track_end), 3, Color::kGrey);
  for (int mark = -2; mark <= 2; ++mark) {
    canvas.Box(x(mark), mark == 0 ? 0 : 2, x(mark), 3, Color::kGrey);
  }
  const double centre = scene.cart.position;
  for (const double side : {-1, 1}) {
    canvas.Box(x(side * track_end), 3, x(side * track_end), y(0.25),
               Color::kGrey);
    canvas.Disc(x(centre + side * 0.17), y(0.05), 0.07 * dots_per_metre,
                Color::kCyan);
  }

  if (scene.recent_push != 0) {
    const double toward = std::copysign(1, scene.recent_push);
    const double tip = centre - toward * (kCartHalfWidth + 0.12);
    const double height = (kCartBottom + kCartTop) / 2;
    const auto stroke = [&](double back, double up) {
      canvas.Line(x(tip), y(height), x(tip - toward * back), y(height + up), 1,
                  Color::kMagenta);
    };
    stroke(0.6, 0);
    stroke(0.16, 0.14);
    stroke(0.16, -0.14);
  }

  const Color pole = scene.cart.pole_is_up() ? Color::kYellow : Color::kRed;
  const double top_x =
      x(centre + kDrawnPoleLength * std::sin(scene.cart.angle));
  const double top_y =
      y(kCartTop + kDrawnPoleLength * std::cos(scene.cart.angle));
  canvas.Line(x(centre), y(kCartTop), top_x, top_y, 1, pole);
  canvas.Disc(top_x, top_y, 0.08 * dots_per_metre, pole);
  canvas.Box(x(centre - kCartHalfWidth), y(kCartBottom),
             x(centre + kCartHalfWidth), y(kCartTop), Color::kCyan);
  return canvas.Lines();
}

// A bar that grows from the middle; `fraction` is in [-1, 1].
std::string Gauge(double fraction, Color color) {
  constexpr int kHalf = 10;
  const auto end = std::lround(std::clamp(fraction, -1.0, 1.0) * kHalf);
  std::string bar;
  for (int i = -kHalf; i <= kHalf; ++i) {
    const bool filled = i * end > 0 && std::abs(i) <= std::abs(end);
    bar += filled ? Paint(color, "━") : Paint(Color::kGrey, i == 0 ? "┼" : "─");
  }
  return bar;
}

std::string Sparkline(const Scene& scene) {
  constexpr const char* kLevels[] = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const double median = Microseconds(scene.latency.Quantile(0.5));
  std::string line(kSparklineLength - scene.recent_latency.size(), ' ');
  for (const auto time : scene.recent_latency) {
    const double level = 2.5 * Microseconds(time) / std::max(median, 1.0);
    line += kLevels[static_cast<int>(std::min(level, 7.0))];
  }
  return Paint(Color::kGreen, line);
}

}  // namespace

void Scene::RecordLatency(std::chrono::nanoseconds time) {
  latency.Record(time);
  recent_latency.push_back(time);
  if (recent_latency.size() > kSparklineLength) recent_latency.pop_front();
}

std::string LatencyText(const Scene& scene) {
  return absl::StrFormat("p50 %.0f us, p99 %.0f us",
                         Microseconds(scene.latency.Quantile(0.5)),
                         Microseconds(scene.latency.Quantile(0.99)));
}

std::string StatusLine(const Scene& scene) {
  if (!scene.news.empty()) return scene.news;
  return absl::StrFormat(
      "%5.1f s  cart %+5.2f m  pole %+5.1f deg  force %+5.1f N  step %s",
      scene.seconds(), scene.cart.position, Degrees(scene.cart.angle),
      scene.force, LatencyText(scene));
}

std::vector<std::string> DrawScene(const Scene& scene, Screen::Size size) {
  std::vector<std::string> lines = {
      absl::StrCat(
          " ", Paint(Color::kBold, "Reflexd"),
          absl::StrFormat("  a GRU policy at %s, stepped over gRPC at %d Hz",
                          scene.address, kRateHz)),
      !scene.news.empty() ? Paint(Color::kYellow, " " + scene.news)
      : scene.forgetful
          ? Paint(Color::kRed, " Its memory is wiped before every step.")
          : Paint(Color::kGrey,
                  " It sees no velocities: the server keeps its "
                  "memory between steps."),
  };
  for (const std::string& line : DrawWorld(scene, size)) {
    lines.push_back(" " + line);
  }
  const auto reading = [&](const char* name, const std::string& value,
                           const std::string& graphic,
                           const std::string& note) {
    lines.push_back(
        absl::StrFormat(" %-8s%11s  %s  %s", name, value, graphic, note));
  };
  const CartPole& cart = scene.cart;
  lines.emplace_back();
  reading("cart", absl::StrFormat("%+.2f m  ", cart.position),
          Gauge(cart.position / kTrackLimit, Color::kCyan),
          Paint(Color::kGrey, "observed"));
  reading("pole", absl::StrFormat("%+.1f deg", Degrees(cart.angle)),
          Gauge(cart.angle / 0.4, Color::kYellow),
          Paint(Color::kGrey, "observed"));
  reading("force", absl::StrFormat("%+.1f N  ", scene.force),
          Gauge(scene.force / kMaxForce, Color::kGreen),
          Paint(Color::kGrey, "the action"));
  if (!scene.recent_latency.empty()) {
    reading(
        "latency",
        absl::StrFormat("%.0f us ", Microseconds(scene.recent_latency.back())),
        Sparkline(scene), LatencyText(scene));
  }
  lines.emplace_back();
  lines.push_back(absl::StrCat(
      Paint(Color::kGrey,
            absl::StrFormat(" step %d, %.1f s", scene.steps, scene.seconds())),
      scene.recent_push == 0 ? "" : Paint(Color::kMagenta, "  pushed!")));
  return lines;
}

}  // namespace cartpole
