#include "llm/plan_chart.h"

#include <cmath>
#include <sstream>

#include "common/terminal.h"
#include "llm/tokenizer/unicode.h"

namespace examples {
namespace {

constexpr double kWidth = 860, kHeight = 560, kMargin = 20;
constexpr double kLeft = 90, kRight = 690, kTop = 104, kBottom = 496;  // Of the plot.
constexpr const char *kInk = "#1f2328", *kFaintInk = "#59636e", *kGrid = "#e3e6ea";
// Okabe and Ito's, which colour-blind readers can tell apart.
constexpr std::array kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                              "#e69f00", "#56b4e9", "#000000", "#999999"};

// Whole characters that XML allows, and no markup.
std::string as_xml(const std::string& bytes, size_t most_characters = SIZE_MAX) {
  std::string ended = bytes + ' ';  // So that a last character that is cut off is replaced too.
  const std::string text = printable(take_whole_characters(ended));
  std::string xml;
  for (std::string_view rest(text.data(), text.size() - 1); !rest.empty(); --most_characters) {
    if (most_characters == 0) return xml + "...";
    const std::string_view c = first_character(rest);
    rest.remove_prefix(c.size());
    const bool is_barred = c == "\xEF\xBF\xBE" || c == "\xEF\xBF\xBF";
    xml += c == "&" ? "&amp;" : c == "<" ? "&lt;" : c == ">" ? "&gt;" : is_barred ? "?" : c;
  }
  return xml;
}

// Logarithmic, from one round number to another.
class Scale {
 public:
  Scale(double least, double most, double from, double to) : from_(from), to_(to) {
    const double span = most / least;
    const std::vector<double> steps = span > 300 ? std::vector{1.0}
                                      : span > 6 ? std::vector{1.0, 2.0, 5.0}
                                                 : std::vector{1.0, 1.5, 2.0, 3.0, 5.0, 7.0};
    for (int power = static_cast<int>(std::floor(std::log10(least))) - 1;; ++power) {
      for (const double step : steps) {
        const double tick = step * std::pow(10, power);
        if (tick < least / 1.03) ticks.clear();
        ticks.push_back(tick);
        if (tick > most * 1.03) return;
      }
    }
  }
  double operator()(double value) const {
    return std::lerp(from_, to_, std::log(value / ticks[0]) / std::log(ticks.back() / ticks[0]));
  }

  std::vector<double> ticks;

 private:
  double from_, to_;
};

class Canvas {
 public:
  Canvas() {
    svg_ << std::fixed;
    svg_.precision(1);
    svg_ << R"(<svg xmlns="http://www.w3.org/2000/svg" width=")" << kWidth << R"(" height=")"
         << kHeight << R"(" viewBox="0 0 )" << kWidth << ' ' << kHeight
         << "\" font-family=\"sans-serif\" font-size=\"12\">\n";
    box(0, 0, kWidth, kHeight, "#ffffff");
  }

  void box(double left, double top, double right, double bottom, const char* colour) {
    svg_ << R"(<path d="M)" << left << ' ' << top << 'H' << right << 'V' << bottom << 'H' << left
         << R"(z" fill=")" << colour << "\"/>\n";
  }
  void text(double x, double y, const std::string& xml, const char* more = "",
            const char* colour = kFaintInk) {
    svg_ << R"(<text transform="translate()" << x << ' ' << y << R"x()" fill=")x" << colour << "\" "
         << more << '>' << xml << "</text>\n";
  }
  void circle(double x, double y, double radius, const char* colour, bool is_hollow,
              const std::string& tip_xml = {}) {
    svg_ << R"(<circle cx=")" << x << R"(" cy=")" << y << R"(" r=")" << radius << R"(" fill=")"
         << colour << R"(" fill-opacity=")" << (is_hollow ? 0 : 0.7) << R"(" stroke=")" << colour
         << R"(" stroke-width="1.5">)" << (tip_xml.empty() ? "" : "<title>" + tip_xml + "</title>")
         << "</circle>\n";
  }
  std::ostream& raw() { return svg_; }
  std::string finish() && { return svg_.str() + "</svg>\n"; }

 private:
  std::ostringstream svg_;
};

void draw_axes(Canvas& canvas, const Scale& x, const Scale& y) {
  for (const double bytes : x.ticks) {
    canvas.box(x(bytes) - 0.5, kTop, x(bytes) + 0.5, kBottom, kGrid);
    canvas.text(x(bytes), kBottom + 18, with_unit(bytes, "B"), R"(text-anchor="middle")");
  }
  for (const double seconds : y.ticks) {
    canvas.box(kLeft, y(seconds) - 0.5, kRight, y(seconds) + 0.5, kGrid);
    canvas.text(kLeft - 8, y(seconds) + 4, with_unit(seconds, "s"), R"(text-anchor="end")");
  }
  canvas.text((kLeft + kRight) / 2, kBottom + 44, "Estimated peak memory of a device (log scale)",
              R"(text-anchor="middle")", kInk);
  canvas.raw() << R"x(<g transform="rotate(-90)">)x";
  canvas.text(-(kTop + kBottom) / 2, kMargin + 6, "Estimated time of a step (log scale)",
              R"(text-anchor="middle")", kInk);
  canvas.raw() << "</g>\n";
}

void draw_legend(Canvas& canvas, const std::map<int64_t, const char*>& colours) {
  double y = kTop + 6;
  const auto entry = [&](double radius, const char* colour, bool is_hollow,
                         const std::string& xml) {
    canvas.circle(kRight + 32, y, radius, colour, is_hollow);
    canvas.text(kRight + 48, y + 4, xml, "", kInk);
    y += 20;
  };
  for (const auto& [stages, colour] : colours) {
    entry(4, colour, false, stages == 1 ? "No pipeline" : std::to_string(stages) + " stages");
  }
  y += 10;
  entry(4, kFaintInk, true, "Recomputed");
  entry(9, kInk, true, "Chosen");
}

}  // namespace

std::string plan_chart(const std::vector<Plan>& all, const std::string& model_name,
                       int64_t memory_bytes) {
  // Those that are far worse would crowd the others into a corner.
  std::vector<Plan> plans = all;
  std::erase_if(plans, [&](const Plan& plan) {
    return plan.seconds > 4 * all[0].seconds || plan.peak_bytes / 3 > memory_bytes;
  });
  const auto [fastest, slowest] = std::ranges::minmax(plans, {}, &Plan::seconds);
  const auto [smallest, largest] = std::ranges::minmax(plans, {}, &Plan::peak_bytes);
  const bool shows_limit = memory_bytes / 4 < largest.peak_bytes;
  const Scale x(smallest.peak_bytes, std::max(largest.peak_bytes, shows_limit ? memory_bytes : 0),
                kLeft, kRight);
  const Scale y(fastest.seconds, slowest.seconds, kBottom, kTop);
  std::map<int64_t, const char*> colours;
  for (const Plan& plan : plans) colours[plan.stages];
  for (size_t i = 0; auto& [stages, colour] : colours) colour = kColours[i++ % kColours.size()];

  Canvas canvas;
  const Plan& chosen = plans[0];
  canvas.text(kMargin, 30,
              std::to_string(plans.size()) + " of " + std::to_string(all.size()) + " plans for " +
                  as_xml(model_name, 36) + " on " + std::to_string(chosen.devices()) +
                  (chosen.devices() > 1 ? " devices" : " device"),
              R"(font-size="16" font-weight="bold")", kInk);
  canvas.text(kMargin, 52, "Chosen: " + as_xml(chosen.summary(), 120), "", kInk);
  canvas.text(kMargin, 70,
              "Estimated at " + with_unit(chosen.seconds, "s") + " a step and " +
                  with_unit(chosen.peak_bytes, "B") + " of " + with_unit(memory_bytes, "B") +
                  ", for " + as_xml(chosen.made_for));
  if (shows_limit) {
    canvas.box(x(memory_bytes), kTop, kRight, kBottom, "#fbeeee");
    canvas.text(kRight, kTop - 8, "Shaded: does not fit in " + with_unit(memory_bytes, "B"),
                R"(text-anchor="end")", "#a4262c");
  }
  draw_axes(canvas, x, y);
  draw_legend(canvas, colours);
  canvas.circle(x(chosen.peak_bytes), y(chosen.seconds), 9, kInk, true);
  for (size_t i = plans.size(); i-- > 0;) {  // The best lie on top.
    const auto& plan = plans[i];
    canvas.circle(x(plan.peak_bytes), y(plan.seconds), 4, colours[plan.stages], plan.recompute,
                  as_xml(plan.summary()) + ": " + with_unit(plan.seconds, "s") + ", " +
                      with_unit(plan.peak_bytes, "B"));
  }
  return std::move(canvas).finish();
}

bool is_plan_chart(const std::string& text) {
  const auto has = [&](const char* part) { return text.find(part) != std::string::npos; };
  return text.starts_with("<svg ") && has(">Chosen: ") && has(">Estimated at ");
}

}  // namespace examples
