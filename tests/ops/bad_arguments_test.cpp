// Gives every integer argument of the ops, layers and makers values that are far out of range, and
// leaves out what op_cases.cpp cannot. Run this under UBSan too.
#include "tests/ops/bad_arguments.h"

namespace testing {
namespace {

// x is (2, 3, 4, 4), and `index` is a zero of shape (1).
struct Given {
  Tensor x, index, filters, none;
};

struct Case {
  const char* source;
  Tensor (*call)(const Given& given, int64_t n);
};

Tensor result_of(const Tensor& tensor) { return tensor; }
template <class T>
Tensor result_of(const T& /*other*/) {
  return {};
}

Tensor attention(const Tensor& x, const AttentionOptions& options) {
  return scaled_dot_product_attention(x, x, x, options);
}

Tensors no_rows(std::span<const int64_t> /*rows*/) { return {}; }

// clang-format off
#define CALL(...) {#__VA_ARGS__, [](const Given& given, [[maybe_unused]] int64_t n) { \
    [[maybe_unused]] const auto& [x, index, filters, none] = given; \
    return result_of((__VA_ARGS__)); }}
#define REDUCTION(name) CALL(name(x, n)), CALL(name(x, {0, n}))

const Case kDimensions[] = {
  REDUCTION(sum), REDUCTION(prod), REDUCTION(mean), REDUCTION(amax), REDUCTION(amin), REDUCTION(logsumexp),
  REDUCTION(any), REDUCTION(all), REDUCTION(var), REDUCTION(stddev), REDUCTION(squeeze), REDUCTION(flip),
  CALL(vector_norm(x, 2, n)), CALL(vector_norm(x, 3, n)), CALL(argmax(x, n)), CALL(argmin(x, n)),
  CALL(softmax(x, n)), CALL(log_softmax(x, n)), CALL(cumsum(x, n)), CALL(sort(x, n)), CALL(topk(x, 1, n)),
  CALL(flatten(x, n)), CALL(flatten(x, 0, n)), CALL(unsqueeze(x, n)), CALL(permute(x, {0, 1, 2, n})),
  CALL(transpose(x, n, 0)), CALL(transpose(x, 0, n)), CALL(narrow(x, n, 0, 1)), CALL(select(x, n, 0)),
  CALL(slice_scatter(x, x, n, {})), CALL(split(x, {2}, n)), CALL(chunk(x, 2, n)), CALL(cat({x, x}, n)),
  CALL(stack({x, x}, n)), CALL(roll(x, 1, n)), CALL(index_select(x, n, index)),
  CALL(index_add(x, n, index, x)), CALL(gather(x, n, index)), CALL(scatter_add(x, n, index, x)),
  CALL(x.size(n)), CALL(cumprod(x, n)), CALL(max_along(x, n)), CALL(unbind(x, n)), CALL(diagonal(x, 0, n)),
  CALL(repeat_interleave(x, 2, n)), CALL(unfold(x, n, 1, 1)), CALL(scatter(x, n, index, x)), CALL(normalize(x, n)),
  CALL(cosine_similarity(x, x, n)), CALL(linalg::cross(x, x, n)), CALL(take_at(x, {index, n})),
  // Indices that are numbers.
  CALL(select(x, 1, n)), CALL(x(n)), CALL(narrow(x, 1, n, 1)), CALL(narrow(x, 1, 1, n)), CALL(x.local(n)),
  CALL(embedding(index, x(0, 0), n)), CALL(nn::Embedding(3, 2, n)), CALL(ones({2}).at<float>(n)),
  CALL(data::Loader(2, no_rows, {}).seek({0, n}), 0),
};

const Case kSizes[] = {
  CALL(zeros({n})), CALL(ones({2, n})), CALL(full({n, n}, 1)), CALL(rand({n})), CALL(randn({n, 4})),
  CALL(randint(0, 2, {n})), CALL(randperm(n)), CALL(randperm(n, {.dtype = DType::float16})), CALL(eye(n)),
  CALL(arange(n)), CALL(linspace(0, 1, n)), CALL(tensor({1.0}, {n})), CALL(Tensor(Shape{n})),
  CALL(DeviceTensor({DType::float32, {n}}, cpu())), CALL(from_blob(&n, {n, n}, {n, 1})),
  CALL(zeros({n, n, 0})), CALL(zeros({n}, {.on = split_on(line(2), 0)})),
  CALL(reshape(x, {n})), CALL(reshape(x, {-1, n})), CALL(reshape(x, {n, n, 96})), CALL(expand(x, {n, n, 2, 3, 4, 4})),
  CALL(repeat(x, {1, n, 1, 1})), CALL(repeat(x, {n, n, n, n, n})), CALL(split(x, {n, n, 2})),
  CALL(split(x, {n, static_cast<int64_t>(2 - static_cast<uint64_t>(n))})),
  CALL(chunk(narrow(x, 0, 0, 0), n)), CALL(pad(x, {n, 0})), CALL(pad(x, {0, n})), CALL(pad(x, {n, n})),
  CALL(topk(x, n)), CALL(one_hot(index, n)), CALL(multinomial(x(0, 0), n)), CALL(multinomial(x(0, 0), n, true)),
  CALL(repeat_interleave(x, n, 0)), CALL(unfold(x, 2, n, 1)), CALL(pixel_shuffle(x, n)), CALL(interpolate(x, {n, n})),
  CALL(pad(x, {n, 0}, Padding::replicate)), CALL(pad(x, {0, n}, Padding::reflect)), CALL(max_pool3d(x, n)),
  CALL(conv3d(x, ones({1, 2, 1, 1, 1}), {}, {.padding = n})), CALL(nn::LSTM(n, 2)), CALL(nn::GRU(2, n)),
  CALL(nn::LSTM(2, 2, {.layers = n})),
  CALL(layer_norm(x, {n})), CALL(rms_norm(x, {n, 4})), CALL(group_norm(x, n)),
  CALL(conv1d(x(0), ones({1, 4, 1}), {}, {.stride = n})), CALL(conv1d(x(0), ones({1, 4, 1}), {}, {.padding = n})),
  CALL(conv2d(x, filters, {}, {.stride = n})), CALL(conv2d(x, filters, {}, {.padding = {0, n}})),
  CALL(conv2d(x, filters, {}, {.dilation = n})), CALL(conv2d(x, filters, {}, {.groups = n})),
  CALL(conv_transpose2d(x, filters, {}, {.stride = n})), CALL(conv_transpose2d(x, filters, {}, {.padding = n})),
  CALL(conv_transpose2d(x, filters, {}, {.dilation = n})), CALL(conv_transpose2d(x, filters, {}, {.groups = n})),
  CALL(conv_transpose2d(x, filters, {}, {}, n)),
  CALL(max_pool2d(x, n)), CALL(max_pool2d(x, 2, {.stride = n})), CALL(max_pool2d(x, 2, {.padding = n})),
  CALL(avg_pool2d(x, n)), CALL(avg_pool2d(x, 2, {.stride = n})), CALL(avg_pool2d(x, 2, {.padding = n})),
  CALL(adaptive_avg_pool2d(x, n)),
  CALL(nn::Linear(n, 2)), CALL(nn::Linear(2, n)), CALL(nn::Linear(0, n)), CALL(nn::Embedding(n, 2)), CALL(nn::Embedding(2, n)),
  CALL(nn::Conv1d(n, 2, 1)), CALL(nn::Conv1d(2, 2, n)), CALL(nn::Conv2d(2, n, 1)), CALL(nn::Conv2d(2, 2, {1, n})),
  CALL(nn::Conv2d(2, 2, 1, {.groups = n})), CALL(nn::Conv2d(3, 2, 1, {.stride = n})(x)),
  CALL(nn::ConvTranspose2d(n, 2, 1)), CALL(nn::ConvTranspose2d(0, n, 1)), CALL(nn::ConvTranspose2d(3, 2, 1, {}, true, n)(x)),
  CALL(nn::LayerNorm(n)), CALL(nn::RMSNorm(n)), CALL(nn::GroupNorm(n, 3)), CALL(nn::GroupNorm(1, n)),
  CALL(nn::BatchNorm1d(n)), CALL(nn::BatchNorm2d(n)), CALL(nn::MultiheadAttention(n, 1)),
  CALL(nn::MultiheadAttention(4, n)), CALL(TensorLayout(DType::float32, {n, n, n}, cpu())),
};

// For these, some or all such values are valid.
const Case kAnyIntegers[] = {
  CALL(roll(x, n, 1)), CALL(tril(x, n)), CALL(triu(x, n)), CALL(chunk(x, n)), CALL(pad(x, {n, ~n})),
  CALL(x(Slice{n})), CALL(x(Slice{{}, n})), CALL(x(Slice{1, n, n})), CALL(x(Slice{}, Slice{{}, {}, n})),
  CALL(slice_scatter(x, x(Slice{0, 1}), 0, {0, n, n})), CALL(var(x, 0, {.correction = n})),
  CALL(attention(x, {.causal = true, .query_offset = n})), CALL(cross_entropy(x(0, 0, Slice{0, 1}), index, {.ignore_index = n})),
  CALL(arange(n, ~n, n)), CALL(arange(0, n, n)), CALL(arange(n, n)), CALL(arange(kMin, kMax, n | (1LL << 60))),
  CALL(randint(n, kMax, {4})), CALL(randint(kMin, n, {4})), CALL(randint(0, n, {4}, {.dtype = DType::float16})),
  CALL(full({2}, n, {.dtype = DType::int32})), CALL(masked_fill(index, index > 0, static_cast<double>(n))),
  CALL(index.clone().fill_(static_cast<double>(n) * 2)), CALL(pad(index, {1, 1}, static_cast<double>(n) * 2)),
  CALL(index + n + n), CALL(index - n - n), CALL((index + n) * n), CALL(abs(neg(index + n))), CALL(square(index + n)),
  CALL(pow(index + 3, n)), CALL(pow(n, index + 2)), CALL(remainder(index + n, -1)), CALL(remainder(n, index)),
  CALL(clamp(index, n, static_cast<double>(n) * 2)), CALL(sum(expand(index + n, {3}))), CALL(prod(expand(index + n, {3}))),
  CALL(cumsum(expand(index + n, {3}), 0)), CALL(matmul(index + n, index + n)), CALL(one_hot(index + n, -1)),
  CALL(conv2d(x, filters, {}, {.stride = n, .padding = n, .dilation = n})),
  CALL(conv_transpose2d(x, filters, {}, {.stride = n, .padding = n, .dilation = n})),
  CALL(max_pool2d(x, n, {.padding = n / 2})), CALL(avg_pool2d(x, n, {.padding = n / 2})), CALL(adaptive_avg_pool2d(x, n)),
  CALL(from_blob(&n, {1, 1}, {n, n}).clone()), CALL(data::Loader({x}, {.batch_size = n}).begin()),
  CALL(optim::step_schedule(1, n)(kMax)), CALL(optim::cosine_schedule(1, n)(kMax)),
  CALL(optim::warmup_schedule(n, optim::constant_schedule(1))(kMax)),
};

const Case kMissing[] = {
  CALL(zeros_like(none)), CALL(ones_like(none)), CALL(multinomial(none, 1)), CALL(allclose(x, none)), CALL(allclose(none, x)),
  CALL(none.to(cpu())), CALL(none.to(DType::int32)), CALL(none.clone()), CALL(none.contiguous()), CALL(none.local(0)),
  CALL(none.item<float>()), CALL(none.to_vector<float>()), CALL(none.fill_(0)), CALL(none.copy_(x)), CALL(index.copy_(none)),
  CALL(operator+=(none, 1)), CALL(operator*=(index, none)), CALL(Tensor().set_requires_grad()), CALL(Tensor().move_to(cpu())),
  CALL(Tensor().to_device_tensor()), CALL(none.unsafe_slice({})), CALL(none.strides()), CALL(none.backward(), 0), CALL(none.set_grad(x), 0),
  CALL(grad({none}, {x})), CALL(grad({sum(x)}, {none})), CALL(annotate_sharding(none, cpu())),
  CALL(from_locals(ones({}).layout(), {none})), CALL(local_map(std::identity(), {none}, {})), CALL(local_map({}, {x}, {})),
  CALL(custom_op("", {x}, {}, {})), CALL(recompute({}, {x})), CALL(plan_sharding({})),
  CALL(cat({})), CALL(stack({})), CALL(einsum("i", {})), CALL(clamp(x, {})),
  CALL(nn::Linear(1, 1)(none)), CALL(nn::Conv1d(1, 1, 1)(none)), CALL(nn::Conv2d(1, 1, 1)(none)),
  CALL(nn::ConvTranspose2d(1, 1, 1)(none)), CALL(nn::Embedding(1, 1)(none)), CALL(nn::LayerNorm(1)(none)),
  CALL(nn::RMSNorm(1)(none)), CALL(nn::GroupNorm(1, 1)(none)), CALL(nn::BatchNorm1d(1)(none)), CALL(nn::BatchNorm2d(1)(none)),
  CALL(nn::Dropout(0.5)(none)), CALL(nn::MultiheadAttention(1, 1)(none)), CALL(nn::clip_grad_norm({none}, 1)),
  CALL(nn::init::uniform(none)), CALL(nn::init::normal(none)), CALL(nn::init::xavier_uniform(none)),
  CALL(nn::init::xavier_normal(none)), CALL(nn::init::kaiming_uniform(none)), CALL(nn::init::kaiming_normal(none)),
  CALL(optim::SGD({none})), CALL(optim::Adam(Tensors())), CALL(data::Loader({none}, {})), CALL(data::Loader(1, {}, {})),
};
// clang-format on

using Check = void (*)(const Outcome& outcome, int64_t n);

void sweep(std::span<const Case> cases, std::initializer_list<int64_t> values, Check check) {
  const LittleMemory limit;
  for (const DeviceMapping& on : {DeviceMapping(cpu()), split_on(line(kDevices), 1)}) {
    const Given given{ones({2, 3, 4, 4}, {.on = on, .requires_grad = true}), integers({0}),
                      ones({3, 3, 2, 2}, {.requires_grad = true})};
    for (const Case& each : cases) {
      for (const int64_t n : values) {
        INFO(std::string(each.source), " with n = ", n, " on ", to_string(on));
        check(attempt(each.source, [&] { return each.call(given, n); }), n);
      }
    }
  }
}

}  // namespace

TEST_CASE("a dimension or an index out of range is an IndexError that quotes it") {
  sweep(kDimensions, {5, -6, kBeyond32Bits, kMax, kMin}, [](const Outcome& outcome, int64_t n) {
    CHECK_EQ(outcome.type, "IndexError");
    CHECK_MESSAGE(outcome.says(std::to_string(n)), outcome.message);
  });
}

TEST_CASE("a negative or an overflowing size is a ValueError") {
  sweep(kSizes, {-7, kMin, kMin + 1, kMax, int64_t{1} << 62},
        [](const Outcome& outcome, int64_t) { CHECK_EQ(outcome.type, "ValueError"); });
}

TEST_CASE("a size that is merely huge is a ValueError or OutOfMemory") {
  sweep(kSizes, {kBeyond32Bits, int64_t{1} << 32, int64_t{1} << 59},
        [](const Outcome& outcome, int64_t) {
          CHECK((outcome.type == "ValueError" || outcome.type == "OutOfMemory"));
        });
}

TEST_CASE("any other integer is taken, or refused by name") {
  sweep(kAnyIntegers, {0, -1, INT32_MAX, kBeyond32Bits, kMax, kMin},
        [](const Outcome& outcome, int64_t) { CHECK_NE(outcome.type, "other"); });
}

TEST_CASE("a number that is cast to DType and names none is a ValueError") {
  for (const int number : {-1, 8, INT32_MAX}) {
    const auto dtype = static_cast<DType>(number);
    const TensorOptions options{.dtype = dtype};
    CHECK_THROWS_WITH_AS((void)ones({2}).to(dtype),
                         ("to: " + std::to_string(number) + " is not a DType").c_str(), ValueError);
    CHECK_THROWS_AS(Tensor({2}, dtype), ValueError);
    CHECK_THROWS_AS(TensorLayout(dtype, {2}, cpu()), ValueError);
    CHECK_THROWS_AS((void)full({2}, 1, options), ValueError);
    CHECK_THROWS_AS((void)tensor({1, 2}, {2}, options), ValueError);
    CHECK_THROWS_AS((void)arange(0, 2, 1, options), ValueError);
    CHECK_THROWS_AS((void)randn({2}, options), ValueError);
    CHECK_THROWS_AS((void)randint(0, 2, {2}, options), ValueError);
    CHECK_THROWS_AS((void)randperm(2, options), ValueError);
    CHECK_THROWS_AS(nn::Linear(2, 2).to(dtype), ValueError);
    CHECK_THROWS_AS(AutocastGuard{dtype}, ValueError);
  }
}

TEST_CASE("a missing tensor or function is a ValueError") {
  sweep(kMissing, {0},
        [](const Outcome& outcome, int64_t) { CHECK_EQ(outcome.type, "ValueError"); });
}

}  // namespace testing
