// Each way has two passes: one for two sums of each channel, and one that writes.
#include "backends/cpu/group_norm.h"

#include <cmath>
#include <vector>

#include "backends/api/row_scale.h"
#include "backends/api/staged.h"
#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/overflow.h"
#include "backends/cpu/simd/tables.h"
#include "backends/cpu/thread_pool.h"

namespace shardgrad::detail {

namespace {

// As (batch, groups, channels, pixels), with the channels innermost or the pixels.
Staged staged(const Strided& array, DType dtype, bool channels_last, bool read) {
  Strided dense = array;
  dense.set_dense_strides(channels_last ? Shape{0, 3, 1, 2} : Shape());
  bool fits = array.dtype == dtype;
  for (int64_t dim = 0; dim < 4; ++dim)
    fits = fits && (array.shape[dim] == 1 || array.strides[dim] == dense.strides[dim]);
  if (fits) return Staged(array);
  const Staged::Form form{dtype, array.shape, dense.strides};
  return read ? Staged::input(array, form) : Staged::output(array, form);
}

// A value for each channel of each image.
template <class T>
class PerChannel {
 public:
  explicit PerChannel(const Strided& x, int64_t copies = 1)
      : memory_(*x.device, dtype_of<T>(), {copies, x.shape[0], x.shape[1], x.shape[2]}),
        data_(memory_->as<T>()) {}
  T& operator[](int64_t index) const { return data_[index]; }
  [[nodiscard]] Strided as_images() const {
    return memory_->viewed({memory_->shape[1], memory_->shape[2] * memory_->shape[3]});
  }

 private:
  Scratch memory_;
  T* data_;
};

template <class T>
class Groups {
 public:
  Groups(const Strided& out, const Normalization& norm, const Strided* grad)
      : norm_(norm),
        size_(norm.x.shape[2]),
        channels_(norm.x.shape[1] * size_),
        pixels_(norm.x.shape[3]),
        all_channels_(norm.x.shape[0] * channels_),
        by_columns_(channels_ > 1 && (pixels_ == 1 || out.strides[3] != 1)),
        x_(staged(norm.x, dtype_of<T>(), by_columns_, true)),
        grad_(grad != nullptr ? std::optional(staged(*grad, dtype_of<T>(), by_columns_, true))
                              : std::nullopt),
        out_(staged(out, dtype_of<T>(), by_columns_, false)),
        weight_(norm.weight),
        center_(norm.x),
        slope_(norm.x),
        shift_(norm.x),
        gain_(norm.x),
        first_(norm.x),
        second_(norm.x) {}

  // False if T was too narrow for the squares.
  bool forward(const Strided* bias, double eps) const {
    const OptionalInput<T> shifts(bias);
    std::atomic<bool> fits = true;
    for_each_part([&](Range part) {
      for_each_group(
          part, [&](int64_t first) { std::fill_n(&center_[first], size_, guess_mean(first)); });
      // Squares about a poor guess would lose the variance to rounding, so then they are taken
      // again.
      bool is_poor = true;
      for (int attempt = 0; attempt < 2 && std::exchange(is_poor, false); ++attempt) {
        by_columns_ || size_* pixels_ > kLongestRun ? add_up(part) : add_up_groups(part);
        for_each_group(part, [&](int64_t first) {
          const double offset = average(first, first_, nullptr);
          const double variance = std::max(average(first, second_, nullptr) - offset * offset, 0.0);
          const double mean = center_[first] + offset;
          const double rstd = 1 / std::sqrt(variance + eps);
          is_poor = is_poor || offset * offset > 4 * variance;
          if (!is_moderate(static_cast<float>(rstd))) fits = false;
          *statistic(norm_.mean, first) = static_cast<float>(mean);
          *statistic(norm_.rstd, first) = static_cast<float>(rstd);
          for (int64_t i = first, channel = first % channels_; i < first + size_; ++i, ++channel) {
            center_[i] = static_cast<T>(mean);
            slope_[i] =
                static_cast<T>(rstd * (weight_.data() != nullptr ? weight_.data()[channel] : 1));
            shift_[i] = shifts.data() != nullptr ? shifts.data()[channel] : 0;
          }
        });
      }
      write(part);
    });
    out_.write_back();
    return fits;
  }

  void backward(const Strided& weight_grad, const Strided& bias_grad) const {
    for_each_part([&](Range part) {
      for_each_group(part, [&](int64_t first) {
        std::fill_n(&center_[first], size_, *statistic(norm_.mean, first));
      });
      add_up(part);
      for_each_group(part, [&](int64_t first) {
        const double rstd = *statistic(norm_.rstd, first);
        const T* const weights =
            weight_.data() != nullptr ? weight_.data() + first % channels_ : nullptr;
        for (int64_t i = first; i < first + size_; ++i) second_[i] *= rstd;
        std::fill_n(&slope_[first], size_,
                    static_cast<T>(-average(first, second_, weights) * rstd * rstd));
        std::fill_n(&shift_[first], size_, static_cast<T>(-average(first, first_, weights) * rstd));
        for (int64_t i = 0; i < size_; ++i)
          gain_[first + i] = static_cast<T>(rstd * (weights != nullptr ? weights[i] : 1));
      });
      write(part);
    });
    out_.write_back();
    for (const auto& [total, sums] :
         {std::pair(weight_grad, second_.as_images()), std::pair(bias_grad, first_.as_images())}) {
      total.backend().reduce(total.viewed({1, channels_}), Combine::sum,
                             {Formula::identity, DType::float64, {sums}}, sums.shape);
    }
  }

 private:
  static constexpr int64_t kLongestRun = 2048;  // Of terms that are summed as T.

  // Channels are numbered through the whole batch. A part is some groups or, by columns, an image.
  // It makes both passes while it is in the cache.
  void for_each_part(FunctionRef<void(Range)> work) const {
    const int64_t unit =
        by_columns_ ? channels_ : size_ * std::max<int64_t>(grain_for(size_ * pixels_) / 4, 1);
    const int64_t parts = ceil_div(all_channels_, unit);
    out_->backend().launch_each(parts, x_->numel(), [&](int64_t i) {
      work({i * unit, std::min(all_channels_, (i + 1) * unit)});
    });
  }

  template <class Work>
  void for_each_group(Range part, const Work& work) const {
    for (int64_t first = part.start; first < part.stop; first += size_) work(first);
  }

  [[nodiscard]] float* statistic(const Strided& array, int64_t first) const {
    return array.as<float>() + first / size_ * array.strides[0];
  }

  [[nodiscard]] int64_t offset_of(int64_t channel, int64_t pixel) const {
    return by_columns_ ? (channel / channels_ * pixels_ + pixel) * channels_ + channel % channels_
                       : channel * pixels_ + pixel;
  }

  [[nodiscard]] T guess_mean(int64_t first) const {
    constexpr int64_t kSamples = 8;
    double sum = 0;
    for (int64_t i = 0; i < kSamples; ++i)
      sum += x_->template as<T>()[offset_of(first + i * size_ / kSamples,
                                            (2 * i + 1) * pixels_ / (2 * kSamples))];
    return static_cast<T>(sum / kSamples);
  }

  [[nodiscard]] double average(int64_t first, const PerChannel<double>& sums,
                               const T* weights) const {
    double total = 0;
    for (int64_t i = 0; i < size_; ++i)
      total += sums[first + i] * (weights != nullptr ? weights[i] : 1);
    return total / (size_ * pixels_);
  }

  [[nodiscard]] ChannelBlock<T> block_of(Range part, int64_t pixel, int64_t count) const {
    const int64_t offset = offset_of(part.start, pixel);
    const int64_t stride = by_columns_ ? channels_ : pixels_;
    const int64_t channels = part.stop - part.start;
    return {{x_->template as<T>() + offset, stride},
            {grad_ ? (*grad_)->template as<T>() + offset : nullptr, stride},
            &center_[part.start],
            by_columns_ ? count : channels,
            by_columns_ ? channels : count,
            by_columns_};
  }

  // A few pixels at a time are summed as T. A lone image's pixels are shared among threads.
  void add_up(Range part) const {
    const int64_t channels = part.stop - part.start;
    const int64_t run = by_columns_ ? std::clamp<int64_t>(4096 / channels, 16, 128) : kLongestRun;
    const int64_t grain = round_up(std::max(ceil_div(pixels_, 16), 4 * grain_for(channels)), run);
    const int64_t tasks = ceil_div(pixels_, grain);
    // It is small, and threads would queue for the pool.
    std::vector<double> memory(tasks * 4 * channels);
    const Rows<double> totals{memory.data(), 4 * channels};
    parallel_ranges(pixels_, grain, [&](int64_t begin, int64_t end) {
      double* const total = totals[begin / grain];
      T* const sums = reinterpret_cast<T*>(total + 2 * channels);
      for (; begin < end; begin += run) {
        kernels_.channel_sums(sums, sums + channels,
                              block_of(part, begin, std::min(run, end - begin)));
        for (int64_t i = 0; i < 2 * channels; ++i) total[i] += sums[i];
      }
    });
    formula_kernels<double>().combine_rows[static_cast<size_t>(Combine::sum)](
        {totals[0], 0}, {totals[1], totals.stride}, tasks - 1, 2 * channels);
    std::copy_n(totals[0], channels, &first_[part.start]);
    std::copy_n(totals[0] + channels, channels, &second_[part.start]);
  }

  // Forward needs only each group's sums. Its first channel gets them.
  void add_up_groups(Range part) const {
    for (const auto* sums : {&first_, &second_})
      std::fill(&(*sums)[part.start], &(*sums)[part.stop - 1] + 1, 0);
    for_each_group(part, [&](int64_t first) {
      std::array<T, 2> sums;
      kernels_.channel_sums(sums.data(), &sums[1],
                            block_of({first, first + 1}, 0, size_ * pixels_));
      first_[first] = sums[0];
      second_[first] = sums[1];
    });
  }

  void write(Range part) const {
    parallel_ranges(pixels_, 4 * grain_for(part.stop - part.start),
                    [&](int64_t begin, int64_t end) {
                      const ChannelBlock<T> block = block_of(part, begin, end - begin);
                      kernels_.channel_affine(
                          {out_->template as<T>() + offset_of(part.start, begin), block.x.stride},
                          block, &slope_[part.start], &shift_[part.start], &gain_[part.start]);
                    });
  }

  const RowKernels<T>& kernels_ = row_kernels<T>();
  const Normalization& norm_;
  int64_t size_, channels_;  // Of a group, and of an image.
  int64_t pixels_, all_channels_;
  bool by_columns_;
  Staged x_;
  std::optional<Staged> grad_;
  Staged out_;
  OptionalInput<T> weight_;
  PerChannel<T> center_, slope_, shift_, gain_;
  PerChannel<double> first_, second_;
};

}  // namespace

void normalize_groups(const Strided& out, const Normalization& norm, const Strided* bias,
                      double eps) {
  if (out.numel() == 0) return;
  bool fits = false;
  const bool overflowed =
      raises(FE_OVERFLOW, [&] { fits = Groups<float>(out, norm, nullptr).forward(bias, eps); });
  if (overflowed || !fits) static_cast<void>(Groups<double>(out, norm, nullptr).forward(bias, eps));
}

void normalize_groups_backward(const Strided& x_grad, const Strided& weight_grad,
                               const Strided& bias_grad, const Normalization& norm,
                               const Strided& out_grad) {
  if (x_grad.numel() == 0) {
    fill(weight_grad, 0);
    return fill(bias_grad, 0);
  }
  bool fits = true;
  for (int64_t i = 0; i < norm.rstd.shape[0]; ++i)
    fits = fits && is_moderate(norm.rstd.as<float>()[i * norm.rstd.strides[0]]);
  with_wide_enough_type(fits ? DType::float32 : DType::float64, [&]<class T>(T) {
    Groups<T>(x_grad, norm, &out_grad).backward(weight_grad, bias_grad);
  });
}

}  // namespace shardgrad::detail
