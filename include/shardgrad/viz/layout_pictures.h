// Pictures of where a tensor's elements live.
#pragma once

#include <shardgrad/framework/layout.h>

#include <concepts>
#include <string>
#include <variant>
#include <vector>

namespace shardgrad::viz {

/// A mesh, a layout, or anything with a layout(). A bare DeviceMapping has no shape to draw, so
/// wrap it in a TensorLayout.
class Drawable {
 public:
  Drawable(const DeviceMesh& mesh) : value_(mesh) {}
  Drawable(const TensorLayout& layout) : value_(layout) {}
  template <class T>
    requires requires(const T& t) {
      { t.layout() } -> std::convertible_to<TensorLayout>;
    }
  Drawable(const T& owner) : value_(TensorLayout(owner.layout())) {}

  [[nodiscard]] const std::variant<DeviceMesh, TensorLayout>& value() const { return value_; }

 private:
  std::variant<DeviceMesh, TensorLayout> value_;
};

struct Titled {
  std::string key;
  Drawable value;
};

/// What blocks cannot show (a mesh of three axes, a tensor split along three dimensions) gets the
/// tree alone. Asking for neither is a ValueError.
struct VisualizeOptions {
  ByName _ = ByName();
  std::string title = {};
  bool blocks = true;  ///< A grid, with a cell for each slice of a tensor or device of a mesh.
  bool tree = true;    ///< A level for each mesh axis, and what is held at each node.
};

/// Prints to_text() to std::cout. On a terminal it is fitted to the width, and Partial and Unknown
/// cells are dim unless NO_COLOR is set.
void visualize(const Drawable& value, const VisualizeOptions& options = {});
/// Plain text, each line of which ends in a newline.
[[nodiscard]] std::string to_text(const Drawable& value, const VisualizeOptions& options = {});
/// A whole SVG document, with a colour for each device.
[[nodiscard]] std::string to_svg(const Drawable& value, const VisualizeOptions& options = {});

/// Several values, smaller and side by side. An empty list is a ValueError.
void visualize(const std::vector<Titled>& values, const VisualizeOptions& options = {});
[[nodiscard]] std::string to_text(const std::vector<Titled>& values,
                                  const VisualizeOptions& options = {});
[[nodiscard]] std::string to_svg(const std::vector<Titled>& values,
                                 const VisualizeOptions& options = {});

}  // namespace shardgrad::viz
