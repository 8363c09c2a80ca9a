#include <shardgrad/framework/tensor.h>

#include <algorithm>

#include "framework/communication/transfer.h"
#include "framework/context/thread_state.h"
#include "framework/tensor/tensor_impl.h"

namespace shardgrad {
namespace detail {
namespace {

// NumPy's defaults: past so many elements, each dimension shows only so many at each end.
constexpr int64_t kMostShown = 1000;
constexpr int64_t kEdge = 3;
// With many dimensions even the ends are too many, so the outer ones show only their first entry.
constexpr int64_t kMostCells = 10'000;
constexpr size_t kLineWidth = 80;
constexpr std::string_view kOpening = "Tensor(";

// Reads only the elements that are shown, so a huge tensor prints as quickly as a small one.
class Printer {
 public:
  explicit Printer(const Value& value)
      : value_(value), shape_(value.layout.shape), index_(filled(rank(shape_), 0)) {}

  std::string print() {
    if (numel(shape_) == 0) return "[]";
    for (int64_t dim = rank(shape_) - 1, cells = 1; dim >= 0 && first_only_ == 0; --dim) {
      cells *= shown(dim);
      if (cells > kMostCells) first_only_ = dim + 1;
    }
    collect(0);
    for (const std::string& cell : cells_) width_ = std::max(width_, cell.size());
    write(0);
    return text_;
  }

 private:
  [[nodiscard]] bool skips(int64_t dim) const {
    return numel(shape_) > kMostShown && shape_[dim] > 2 * kEdge;
  }
  [[nodiscard]] int64_t shown(int64_t dim) const {
    if (dim < first_only_) return 1;
    return skips(dim) ? 2 * kEdge : shape_[dim];
  }

  template <class T>
  T element() const {
    T number{};
    const Shape one = filled(rank(shape_), 1);
    read_window(
        {&LocalDevice::of(cpu()), reinterpret_cast<std::byte*>(&number), dtype_of<T>(), one, one},
        index_, value_);
    return number;
  }

  [[nodiscard]] std::string cell() const {
    const DType dtype = value_.layout.dtype;
    if (dtype == DType::boolean) return format("{}", element<bool>());
    if (!is_floating_point(dtype)) return format("{}", element<int64_t>());
    return format("{:.{}g}", element<double>(), element_size(dtype) == 2 ? 4 : 6);
  }

  void collect(int64_t dim) {
    if (dim == rank(shape_)) return cells_.push_back(cell());
    for (int64_t i = 0; i < shown(dim); ++i) {
      index_[dim] = i < kEdge ? i : i + shape_[dim] - shown(dim);
      collect(dim + 1);
    }
  }

  void separate(int64_t dim) {
    text_ += ',';
    const bool in_row = dim + 1 == rank(shape_);
    const size_t line_start = text_.rfind('\n');
    const size_t column = line_start == std::string::npos ? kOpening.size() + text_.size()
                                                          : text_.size() - line_start;
    if (in_row && column + width_ + 2 <= kLineWidth) {
      text_ += ' ';
      return;
    }
    text_.append(dim + 2 < rank(shape_) ? 2 : 1, '\n');
    text_.append(kOpening.size() + dim + 1, ' ');
  }

  void write(int64_t dim) {
    if (dim == rank(shape_)) {
      text_ += format("{:>{}}", cells_[next_cell_++], width_);
      return;
    }
    text_ += '[';
    for (int64_t i = 0; i < shown(dim); ++i) {
      if (i > 0) separate(dim);
      if (i == kEdge && skips(dim)) {
        text_ += "...";
        separate(dim);
      }
      write(dim + 1);
    }
    if (dim < first_only_ && shape_[dim] > 1) text_ += ", ...";
    text_ += ']';
  }

  const Value& value_;
  const Shape& shape_;
  Shape index_;
  int64_t first_only_ = 0;  // The number of such outer dimensions.
  std::vector<std::string> cells_;
  size_t next_cell_ = 0, width_ = 0;
  std::string text_;
};

}  // namespace
}  // namespace detail

using namespace detail;

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "Tensor(undefined)";
  const OpScope scope("to_string");
  const ValuePtr& value = value_of(tensor);
  const bool has_values = !value->shards.empty() && !value->mesh().is_meta() &&
                          !value->layout.mapping.has(Use::unknown);
  std::string text(kOpening);
  text += has_values ? Printer(*readable(value)).print() : "?";
  text += ", ";
  const bool on_default_device = tensor.mapping() == DeviceMapping(cpu());
  text += on_default_device ? to_string(tensor.spec()) : describe(value->layout);
  if (const std::optional<std::string> name = tensor.name()) text += ", name=" + in_quotes(*name);
  return text + (tensor.requires_grad() ? ", requires_grad)" : ")");
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  return print(out, to_string(tensor));
}

std::string to_string(const Operand& operand) {
  const std::optional<Scalar>& number = operand.number();
  return number ? to_string(*number) : to_string(operand.tensor());
}

}  // namespace shardgrad
