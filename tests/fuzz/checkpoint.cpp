// Checkpoints. The safetensors around them has a target of its own, so an input here is a listing,
// from which the target makes a well-formed file:
//
//   a letter for the optimizer, and the metadata as JSON
//   NAME DTYPE SIZE,SIZE,... HEX      for each tensor, whose bytes repeat until it is full
#include <shardgrad/framework/io.h>
#include <shardgrad/ops/checkpoint.h>

#include "framework/io/stored_array.h"
#include "framework/primitives/random.h"
#include "tests/fuzz/target.h"

namespace fuzz {
namespace {

using detail::format;

struct Model : nn::Module {
  Tensor& w = add_parameter("w", ones({3, 2}, {.on = {cpu_mesh({{"x", 2}}), {Sharded{0}}}}));
  Tensor& tied = add_parameter("tied", w);
  Tensor& half = add_parameter("half", ones({2}, {.dtype = DType::float16}));
  Tensor& count = add_buffer("count", ones({}, {.dtype = DType::int32}));
};

// The names of a user's state come from the file.
struct UsersOptimizer : optim::Optimizer {
  explicit UsersOptimizer(Tensors parameters) : Optimizer({std::move(parameters), 1, 0}) {}
  void step() override {
    const Tensor& w = groups()[0].parameters[0];
    state(w, "last") = w.detach().clone();
    state(w, "calls") = ones({}, {.on = w.mapping().mesh()});
  }
};

struct Run {
  explicit Run(int letter) {
    if (letter == 'a') {
      optimizer = std::make_unique<optim::Adam>(model.parameters());
    } else if (letter == 's') {
      optimizer =
          std::make_unique<optim::SGD>(model.parameters(), optim::SGDOptions{.momentum = 0.5});
    } else {
      optimizer = std::make_unique<UsersOptimizer>(model.parameters());
    }
    manual_seed(1);
    model.w.set_grad(ones_like(model.w));
    optimizer->step();
  }

  // All that a checkpoint holds.
  [[nodiscard]] Strings contents() const {
    const detail::Draw draw = detail::GeneratorState::get();
    Strings all{format("{} {}", draw.seed, draw.number)};
    for (const StateDict& part : {model.state_dict(), optimizer->state_dict()}) {
      for (const auto& [name, x] : part) {
        all.push_back(format("{} {} {}", name, x.spec(), bytes_of(x)));
      }
    }
    return all;
  }

  Model model;
  std::unique_ptr<optim::Optimizer> optimizer;
};

std::string file_of(std::string_view listing) {
  constexpr size_t kLargestTensor = 4096;
  std::string header = R"({"__metadata__":)" + take_until(listing, "\n");
  std::string data;
  while (!listing.empty()) {
    const std::string text = take_until(listing, "\n");
    std::string_view line = text;
    const std::string name = take_until(line, " ");
    const std::string dtype = take_until(line, " ");
    const std::string shape = take_until(line, " ");
    const auto types = detail::stored_types();
    const auto type = std::ranges::find(types, dtype, &detail::StoredType::safetensors_name);
    size_t bytes = type == types.end() ? 0 : type->bytes;
    for (std::string_view sizes = shape; !sizes.empty();) {
      bytes *= std::strtoull(take_until(sizes, ",").c_str(), nullptr, 10);
    }
    const size_t start = data.size();
    for (size_t i = 0; i < std::min(bytes, kLargestTensor); ++i) {
      const std::string hex(line.substr(line.empty() ? 0 : 2 * i % line.size(), 2));
      data += static_cast<char>(std::strtol(hex.c_str(), nullptr, 16));
    }
    header += format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, dtype,
                     shape, start, data.size());
  }
  return with_length(header + "}", 8) + data;
}

bool is_new_in_version_2(std::string_view name) {
  return name.starts_with("parameter.") || name.starts_with("optimizer.option.") ||
         name.ends_with(".kind") || name.ends_with(".last_lr") || name.ends_with(".lr_ratio");
}

std::string seed(char letter, int version = 2) {
  const Run run(letter);
  save_checkpoint(folder() / "seed", run.model, *run.optimizer);
  std::string listing = format(R"({}{{"shardgrad_checkpoint":"{}","k":""}})", letter, version);
  for (const auto& [name, x] : load_safetensors(folder() / "seed")) {
    if (version == 1 && is_new_in_version_2(name)) continue;
    listing += format("\n{} {} {} ", name, detail::stored_type(x.dtype()).safetensors_name,
                      detail::join(x.shape(), ","));
    const bool is_text = x.dtype() == DType::uint8;
    for (const char byte : bytes_of(x).substr(0, is_text ? x.numel() : element_size(x.dtype()))) {
      listing += format("{:02x}", static_cast<uint8_t>(byte));
    }
  }
  return listing;
}

bool run_checkpoint(std::string_view input) {
  const int letter = take_byte(input);
  const auto path = folder().write("input", file_of(input));
  Run run(letter);
  const Strings before = run.contents();
  std::map<std::string, std::string> metadata;
  if (!accepts<FormatError, ValueError>(
          [&] { metadata = load_checkpoint(path, run.model, *run.optimizer); })) {
    require(run.contents() == before, "a failed load changes nothing");
    return false;
  }

  const StateDict saved = load_safetensors(path);
  const StateDict now = run.model.state_dict();
  for (const auto& [name, x] : saved) {
    if (!name.starts_with("model.")) continue;
    const Tensor& loaded = now.at(name.substr(6));
    require(identical(loaded, x.to(loaded.dtype())), "the model has the file's values");
  }
  const Strings after = run.contents();
  save_checkpoint(folder() / "output", run.model, *run.optimizer, metadata);
  Run resumed(letter);
  require(load_checkpoint(folder() / "output", resumed.model, *resumed.optimizer) == metadata &&
              resumed.contents() == after,
          "saving keeps what was loaded");
  resumed.optimizer->step();
  return true;
}

}  // namespace

Target checkpoint_target() {
  Target target{
      "checkpoint",
      run_checkpoint,
      {seed('a'), seed('s'), seed('u'), seed('a', 1)},
      {"model.tied", "optimizer.state.1.", "optimizer.group.1.", "optimizer.master.1", "parameter.",
       "\nmodel.x U8 0 ", "\noptimizer.state.1.x U8  00", "3,2", ",0", "4294967296", "0000c07f",
       "0000807f", "000000000000f87f", "0000000000004043", "ffffffffffffff7f"}};
  for (const detail::StoredType& type : detail::stored_types()) {
    target.dictionary.emplace_back(type.safetensors_name);
  }
  return target;
}

}  // namespace fuzz
