// Programs of the kinds in PyTorch's examples, written as a user would port them. Each must learn.
#include "tests/support/tensors.h"

using namespace testing;

TEST_CASE("a variational autoencoder learns stripes, with RMSprop and an average of its weights") {
  struct Vae : nn::Module {
    nn::Sequential& encoder =
        add_module("encoder", nn::Sequential(nn::Conv2d(1, 4, 3, {.padding = 1}), relu,
                                             nn::MaxPool2d(2), nn::Flatten(), nn::Linear(36, 8)));
    nn::Sequential& decoder =
        add_module("decoder", nn::Sequential(nn::Linear(4, 32), relu, nn::Linear(32, 36), sigmoid));

    Tensor loss(const Tensor& images) const {
      const Tensors code = chunk(encoder(images), 2, 1);
      const Tensor spread = exp(0.5 * code[1]);
      const Tensor rebuilt = decoder(code[0] + randn_like(spread) * spread);
      const Tensor divergence = -0.5 * sum(1 + code[1] - pow(code[0], 2) - exp(code[1]));
      return (binary_cross_entropy(rebuilt, flatten(images, 1), Reduction::sum) + divergence) /
             images.size(0);
    }
  };
  manual_seed(1);
  const Tensor images = repeat(eye(6)(Slice{}, NewAxis{}, Slice{}, NewAxis{}), {8, 1, 1, 6});
  Vae model;
  nn::shard(model, line(2));
  Vae average = nn::copy_of(model);
  optim::RMSprop optimizer(model.parameters());
  data::Loader loader(
      {images}, {.batch_size = 16, .shuffle = true, .on = split_on(line(2), 0), .prefetch = true});
  for (int epoch = 0; epoch < 80; ++epoch) {
    for (const Tensors& batch : loader) {
      optimizer.zero_grad();
      model.loss(batch[0]).backward();
      optimizer.step();
      nn::update_average(average, model, 0.1);
    }
  }
  CHECK(average.loss(images).item<float>() < 9);  // Each pixel on its own would cost 16.2.
}

TEST_CASE("two LSTM cells learn to go on with a sine wave, by L-BFGS") {
  struct Predictor : nn::Module {
    nn::LSTMCell& first = add_module("lstm1", nn::LSTMCell(1, 6));
    nn::LSTMCell& second = add_module("lstm2", nn::LSTMCell(6, 6));
    nn::Linear& out = add_module("linear", nn::Linear(6, 1));

    Tensor operator()(const Tensor& waves) const {
      nn::LSTMCell::Result lower, upper;
      Tensors outputs;
      for (const Tensor& value : unbind(waves, 1)) {
        lower = first(value(Ellipsis{}, NewAxis{}), lower.h, lower.c);
        upper = second(lower.h, upper.h, upper.c);
        outputs.push_back(out(upper.h));
      }
      return cat(outputs, 1);
    }
  };
  manual_seed(1);
  const Tensor waves = sin((arange(13) + unsqueeze(arange(4) * 3, 1)).to(DType::float64) / 2);
  Predictor model;
  model.to(DType::float64);
  optim::LBFGS optimizer(model.parameters(), {.max_iterations = 40, .history = 10});
  const Tensor loss = optimizer.minimize(
      [&] { return mse_loss(model(waves(Slice{}, Slice{0, -1})), waves(Slice{}, Slice{1})); });
  CHECK(loss.item<double>() < 0.03);  // Repeating the last value would cost 0.12.
}
