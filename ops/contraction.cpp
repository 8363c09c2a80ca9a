#include "ops/contraction.h"

namespace shardgrad::detail {
namespace {

// The labels by their part in a batched matrix product: (batch, m, k) x (batch, k, n).
struct Roles {
  explicit Roles(const Contraction& labels) {
    for (const int64_t label : labels.out) {
      const bool in_a = find_label(labels.a, label) >= 0;
      const bool in_b = find_label(labels.b, label) >= 0;
      (in_a && in_b ? batch : in_a ? m : n).push_back(label);
    }
    for (const int64_t label : labels.a) {
      if (find_label(labels.out, label) < 0) k.push_back(label);
    }
  }

  Shape batch, m, n, k;
};

// A shard as a batch of matrices: itself if its strides allow, and else a row-major copy.
class Matrices {
 public:
  Matrices(const Strided& shard, const Shape& labels, const Shape& batch, const Shape& rows,
           const Shape& columns)
      : shard_(shard), labels_(labels), array_{shard.device, shard.data, shard.dtype} {
    for (const int64_t& label : batch) add_dim({&label, 1});
    const bool rows_merge = add_dim({rows.begin(), rows.end()});
    const bool columns_merge = add_dim({columns.begin(), columns.end()});
    if (array_.shape[-2] == 1) array_.strides[-2] = array_.shape[-1] * array_.strides[-1];
    if (!rows_merge || !columns_merge) use_copy(concat(concat(batch, rows), columns));
  }

  const Strided& operator*() const { return array_; }

  [[nodiscard]] const Strided& read() const {
    if (!order_.empty()) copy(unmerged(), shard_.permuted(order_));
    return array_;
  }
  void write_back() const {
    if (!order_.empty()) copy(shard_.permuted(order_), unmerged());
  }

 private:
  // One dimension for all these labels. False if their elements are not evenly spaced.
  bool add_dim(std::span<const int64_t> group) {
    int64_t size = 1;
    int64_t stride = 1;
    bool is_even = true;
    for (size_t i = group.size(); i-- > 0;) {
      const int64_t dim = find_label(labels_, group[i]);
      const int64_t length = shard_.shape.begin()[dim], step = shard_.strides.begin()[dim];
      if (length == 1) continue;
      if (size == 1) stride = step;
      is_even = is_even && step == stride * size;
      size *= length;
    }
    array_.shape.push_back(size);
    array_.strides.push_back(stride);
    return is_even;
  }

  void use_copy(const Shape& labels) {
    for (const int64_t label : labels) order_.push_back(find_label(labels_, label));
    memory_ = Block(*shard_.device, shard_.bytes());
    array_.data = memory_.data();
    array_.set_dense_strides({});
  }

  [[nodiscard]] Strided unmerged() const { return array_.viewed(permuted(shard_.shape, order_)); }

  const Strided& shard_;
  const Shape& labels_;
  Strided array_;
  Shape order_;  // Of the shard's dimensions in the copy, if there is one.
  Block memory_;
};

// What `Matrices` makes of a shard that has two dimensions, for a fraction of the work. It is the
// shard itself, or else lies in `room`.
const Strided* as_matrix(const Strided& shard, bool transposes, Strided& room) {
  const size_t row = transposes ? 1 : 0, column = 1 - row;
  const int64_t rows = shard.shape.begin()[row], columns = shard.shape.begin()[column];
  if (!transposes && rows != 1 && columns != 1) return &shard;
  const int64_t step = columns == 1 ? 1 : shard.strides.begin()[column];
  room = shard;
  room.shape[0] = rows;
  room.shape[1] = columns;
  room.strides[0] = rows == 1 ? columns * step : shard.strides.begin()[row];
  room.strides[1] = step;
  return &room;
}

// Inputs: a, b and the bias. Leading dimensions are merged only inside the kernel, on each shard,
// so a split of any of them can stay.
struct Contract {
  static constexpr std::string_view name = "contract";
  Contraction labels;
  DType result;  // That of a and b, or float32 if they have 16 bits.

  [[nodiscard]] auto attributes() const { return std::tie(labels.a, labels.b, labels.out, result); }
  void rule(Rule& rule) const {
    std::array<Factor, Contraction::kMaxLabels> factor_of;
    factor_of.fill(kWhole);
    const auto factors = [&](const Shape& list, const Shape& sizes) {
      Factors dims;
      for (int64_t dim = 0; dim < rank(list); ++dim) {
        Factor& factor = factor_of[list[dim]];
        if (factor == kWhole) factor = rule.factor(sizes[dim]);
        dims.push_back(factor);
      }
      return dims;
    };
    rule.input(0, factors(labels.a, rule.shape(0)));
    rule.input(1, factors(labels.b, rule.shape(1)));
    const Factors out = factors(labels.out, {});
    if (rule.has(2)) rule.input(2, {out.back()});
    rule.inputs[2].is_addend = true;
    rule.output(result, out).feeds_products = is_half(result) && ends_in_whole_rows();
  }

  // Whether the result's last dimension is all of a side of the kernel's matrix.
  [[nodiscard]] bool ends_in_whole_rows() const {
    const Roles roles(labels);
    return !labels.out.empty() &&
           (roles.n == Shape{labels.out[-1]} || roles.m == Shape{labels.out[-1]});
  }

  // Whether it is one (m, k) x (k, n), of which any of the three may be transposed.
  [[nodiscard]] bool is_of_two_matrices() const {
    return labels.a.size() == 2 && labels.b.size() == 2 && labels.out.size() == 2 &&
           (find_label(labels.a, labels.out[0]) < 0 || find_label(labels.b, labels.out[0]) < 0);
  }

  void multiply_two_matrices(const KernelCall& call) const {
    const bool rows_lead = find_label(labels.a, labels.out[0]) >= 0;
    const int64_t m = labels.out[rows_lead ? 0 : 1], n = labels.out[rows_lead ? 1 : 0];
    Strided room_for_a, room_for_b, room_for_out;
    const Strided& out = *as_matrix(call.out(), !rows_lead, room_for_out);
    call.backend().gemm(out, *as_matrix(call.in(0), labels.a[0] != m, room_for_a),
                        *as_matrix(call.in(1), labels.b[1] != n, room_for_b),
                        call.accumulates() ? &out : call.optional_in(2));
  }

  void kernel(const KernelCall& call) const {
    if (is_of_two_matrices()) return multiply_two_matrices(call);
    const Roles roles(labels);
    const Matrices a(call.in(0), labels.a, roles.batch, roles.m, roles.k);
    const Matrices b(call.in(1), labels.b, roles.batch, roles.k, roles.n);
    const Matrices out(call.out(), labels.out, roles.batch, roles.m, roles.n);
    call.backend().gemm(*out, a.read(), b.read(),
                        call.accumulates() ? &out.read() : call.optional_in(2));
    out.write_back();
  }

  static Saves saves(const Needs& needs) { return {bit(0, needs[1]) | bit(1, needs[0])}; }

  void gradient(Backward& backward) const {
    const Tensor& g = backward.grad();
    for (const size_t i : {0, 1}) {
      if (!backward.needs(i)) continue;
      const Contraction back{labels.out, i == 0 ? labels.b : labels.a,
                             i == 0 ? labels.a : labels.b};
      const Tensor other = backward.input(1 - i);
      // Under autocast the input may be float32, and then so is the product.
      const DType dtype = backward.layout(i).dtype == DType::float32 ? DType::float32 : g.dtype();
      if (Backward::is_recorded() || dtype == DType::float16) {  // Whose parts may overflow.
        backward.set(i, contract(back, g, other));
      } else {
        add_gradient(backward, i, Contract{back, dtype}, g, other, Tensor());
      }
    }
    if (backward.needs(2)) backward.set(2, g);
  }
};

DimSet summed_dims(const Shape& operand, const Shape& result) {
  DimSet dims;
  for (int64_t dim = 0; dim < rank(operand); ++dim) {
    if (find_label(result, operand[dim]) < 0) dims.add(dim);
  }
  return dims;
}

}  // namespace

Tensor contract(const Contraction& labels, const Tensor& a, const Tensor& b, const Tensor& bias) {
  const Tensor left = autocast_operand(a, b, cast_at_same_vertex);
  const Tensor right = autocast_operand(b, a, cast_at_same_vertex);
  const Tensor addend = autocast_operand(bias, left, cast_at_same_vertex);
  if (left.dtype() == DType::boolean) fail<ValueError>("needs numbers, but got {}", a.spec());
  require_same_dtype(left, right);
  require_same_dtype(left, addend);
  if (left.dtype() == DType::float16 &&
      (parts_may_overflow(left, summed_dims(labels.a, labels.out)) ||
       parts_may_overflow(right, summed_dims(labels.b, labels.out)))) {
    return compute(Contract{labels, DType::float32}, widened_in_place_of(left),
                   widened_in_place_of(right), widened(addend))
        .to(left.dtype());
  }
  return compute(Contract{labels, left.dtype()}, left, right, addend);
}

}  // namespace shardgrad::detail
