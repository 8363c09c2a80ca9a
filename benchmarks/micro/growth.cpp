#include "growth.h"

#include "common/models.h"
#include "measure.h"

namespace micro {
namespace {

using namespace examples;

template <class Model>
Timed training_steps(Model made, const Tensor& x, const Tensor& y) {
  const auto model = std::make_shared<Model>(std::move(made));
  // So slow that the one batch is never learnt, which would end in subnormal gradients.
  const auto optimizer =
      std::make_shared<optim::AdamW>(model->parameters(), optim::AdamOptions{.lr = 1e-7});
  return calls_of([=] {
    optimizer->zero_grad();
    const Tensor loss = model->loss(x, y);
    loss.backward();
    optimizer->step();
    return loss.item<double>();
  });
}

int64_t pool_bytes() { return memory_stats(cpu()).live_bytes + memory_stats(cpu()).cached_bytes; }

// Sets the counter x_time, which is 10 if the cost is linear.
void time_tenfold(State& state, const Timed& small, const Timed& large) {
  const Timed ten_small = [&](int64_t calls) { return small(10 * calls); };
  state.counters["x_time"] = 10 * time_ratio(large, run_loop(state, large), ten_small);
}

void add_model(const std::string& name, int threads, int64_t batch, Timed (*steps_of)(int64_t)) {
  const std::string suffix = name + "/batch:" + std::to_string(batch);
  add_benchmark("growth/ten_times_the_batch/" + suffix, threads,
                [=](State& state) { time_tenfold(state, steps_of(batch), steps_of(10 * batch)); });
  add_benchmark("growth/pool/" + suffix, threads, [=](State& state) {
    release_cached_memory(cpu());
    const Timed steps = steps_of(batch);
    steps(3);
    const int64_t warm = pool_bytes();
    run_loop(state, steps);
    state.counters["bytes_taken"] = static_cast<double>(pool_bytes() - warm);
  });
}

// Builds a model of so many layers, with a shard rule and a group for each.
Timed setting_up(int64_t layers) {
  return calls_of([=] {
    nn::ModuleList<nn::RMSNorm> model;
    std::vector<nn::ShardRule> rules;
    for (int64_t i = 0; i < layers; ++i) {
      model.push_back(nn::RMSNorm(2));
      rules.push_back({std::to_string(i) + ".weight", {Sharded{0}}});
    }
    nn::shard(model, cpu_mesh({{"tp", 2}}), rules);
    optim::SGD optimizer({model[0].weight});
    for (int64_t i = 1; i < layers; ++i) optimizer.add_group({{model[i].weight}});
    return optimizer.state_dict().size();
  });
}

void time_groups(State& state) { time_tenfold(state, setting_up(500), setting_up(5000)); }

// Fills a buffer row by row, each from the one before, and takes the gradient.
Timed filling(int64_t rows) {
  const Tensor bias = zeros({256}, {.requires_grad = true});
  return calls_of([=] {
    const Tensor states = zeros({rows, 256});
    for (int64_t row = 1; row < rows; ++row) states(row).copy_(tanh(states(row - 1) + bias));
    return grad({sum(states)}, {bias});
  });
}

void time_slices(State& state) { time_tenfold(state, filling(400), filling(4000)); }

// Moves an 8 x 8 tensor from one placement to another, so on a large mesh most shards are empty.
Timed resharding(int64_t devices, const Placement& from, const Placement& to) {
  const DeviceMesh mesh = cpu_mesh({{"dp", devices}});
  const Tensor x = ones({8, 8}).to({mesh, {from}});
  return calls_of([=] { return x.to({mesh, {to}}); });
}

void add_collective(const std::string& name, int threads, const Placement& from,
                    const Placement& to) {
  add_benchmark("growth/ten_times_the_mesh/" + name, threads, [=](State& state) {
    time_tenfold(state, resharding(400, from, to), resharding(4000, from, to));
  });
}

void time_column_load(State& state) {
  const auto path = std::filesystem::temp_directory_path() / "shardgrad-columns.safetensors";
  const auto loads = [&](int64_t dim) {
    const auto table = std::make_shared<nn::Embedding>(50000, 64);
    nn::shard(*table, cpu_mesh({{"tp", 8}}), {{"weight", {Sharded{dim}}}});
    const auto optimizer = std::make_shared<optim::SGD>(table->parameters());
    save_checkpoint(path, *table, *optimizer);
    return calls_of([=] { return load_checkpoint(path, *table, *optimizer).size(); });
  };
  const Timed rows = loads(0), columns = loads(1);
  state.counters["x_time"] = time_ratio(columns, run_loop(state, columns), rows);
  std::filesystem::remove(path);
}

}  // namespace

void add_growth(int threads) {
  add_benchmark("growth/ten_times_the_groups", threads, time_groups);
  add_benchmark("growth/ten_times_the_slices", threads, time_slices);
  add_benchmark("growth/load_columns_over_rows", threads, time_column_load);
  add_collective("all_gather", threads, Sharded{0}, Replicated{});
  add_collective("all_to_all", threads, Sharded{0}, Sharded{1});
  add_collective("reduce_scatter", threads, Partial{}, Sharded{0});
  add_collective("all_reduce", threads, Partial{}, Replicated{});
  add_model("tiny", threads, 32,
            [](int64_t n) { return training_steps(Tiny(), randn({n, 16}), randn({n, 1})); });
  add_model("mlp", threads, 128,
            [](int64_t n) { return training_steps(Mlp(), randn({n, 784}), randint(0, 10, {n})); });
  add_model("cnn", threads, 64, [](int64_t n) {
    return training_steps(Cnn(), randn({n, 1, 28, 28}), randint(0, 10, {n}));
  });
  add_model("gpt", threads, 8, [](int64_t n) {
    const GptConfig config;
    const Tensor ids = randint(0, config.vocabulary, {n, config.sequence});
    return training_steps(Gpt(config), ids, ids);
  });
}

}  // namespace micro
