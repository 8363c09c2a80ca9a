// `llm plan`, and fine-tuning by a plan.
#include "llm/planner.h"
#include "llm/training.h"
#include "tests/examples/llm_models.h"

namespace examples {
namespace {

TEST_CASE_FIXTURE(Models, "llm plan needs only config.json, and finetune follows its plan") {
  const std::string wide = config_of(kLlama, R"("hidden_size": 64, "intermediate_size": 256)");
  const std::string folder = "<b>&\033\xFF";
  fs::create_directory(path() / folder);
  write(folder + "/config.json", wide);
  const std::string flags = " --batch 4 --sequence 7 --float32 --memory-limit 1 --devices ";
  const Outcome planned = run("examples/llm plan '" + folder + "'" + flags + "4");
  const Plan plan = Plan::from_json(read("plan.json"), "plan.json");
  CHECK(planned.numbers_after("are estimates:\n  speed:").at(0) ==
        doctest::Approx(4 * 7 / plan.seconds).epsilon(1e-3));
  const std::string chart = read("plan.svg");
  CHECK(chart.find("for &lt;b&gt;&amp;?\xEF\xBF\xBD on 4 devices") != std::string::npos);
  CHECK(chart.find("<title>" + plan.summary() + ": ") != std::string::npos);
  CHECK(Outcome{0, chart}.numbers_after("<title>").size() > 3);

  write_model("wide", wide);
  const Outcome tuned = finetune("wide --plan plan.json --memory-limit 1");
  check_same_run(tuned, finetune("wide"));
  CHECK(tuned.text.starts_with("plan: " + plan.summary() + "\ntraining"));
  check_refused("examples/llm plan wide" + flags + "1", "the smallest peak found is 2.");
  check_refused("examples/llm plan wide --output wide/config.json", "holds something else");
  write("floor.svg", R"(<svg xmlns="http://www.w3.org/2000/svg"><text>Kitchen</text></svg>)");
  write("sales.json", R"({"strategy": "grow", "memory_bytes": 1})");
  for (const std::string flag :
       {"--output floor.json", "--output sales.json", "--save-hardware sales.json"}) {
    check_refused("examples/llm plan wide " + flag, "holds something else");
  }
  for (int i = 0; i < 2; ++i) {  // Its own files are replaced.
    CHECK(attempt("examples/llm plan wide --save-hardware h100.json" + flags + "4").status == 0);
  }
  check_refused("examples/llm plan wide --hardware h1000", "a100, h100 or a JSON file");
}

TEST_CASE_FIXTURE(Models, "a search and an edited plan give one device's losses") {
  Hardware slow = Hardware::a100();  // So that splitting pays.
  slow.float_flops = 1e7;
  slow.save(path() / "slow.json");
  check_same_run(finetune("gpt2 --lora 2 --parallel search --hardware slow.json"),
                 finetune("gpt2 --lora 2"));

  write_model("deep", config_of(kLlama, R"("num_hidden_layers": 5, "attention_dropout": 0.1,
    "tie_word_embeddings": true)"));
  write("plan.json", "\xEF\xBB\xBF" + write_plan(R"("interleave": 1)", R"("interleave": 2)"));
  const Outcome staged = finetune("deep --plan plan.json --batch 3");
  check_same_run(staged, finetune("deep --batch 3"));
  CHECK(staged.text.starts_with("plan: pp=2 (interleaved 2 times) x dp=2"));
  CHECK(staged.text.find("made for --batch 4 --sequence 7") != std::string::npos);
}

TEST_CASE_FIXTURE(Models, "the planner takes stages for slow links, and recomputes to fit") {
  const Settings config(write("config.json", config_of(kLlama, R"("hidden_size": 2048,
    "intermediate_size": 8192, "num_hidden_layers": 4, "max_position_embeddings": 65536)")));
  Hardware hardware = Hardware::a100();
  hardware.inside.bandwidth = 8e8;
  const Workload workload{22, 512};
  const Plan staged = find_plans(config, workload, 2, hardware)[0];
  CHECK((staged.stages == 2 && !staged.recompute));
  {
    // Its figures come from shorter steps.
    REQUIRE(staged.strategy.microbatches() > 10);
    const DeviceMesh mesh = meta_mesh(staged.axes());
    const auto model = model_on_meta(config);
    staged.place(*model, mesh);
    optim::AdamW optimizer(model->parameters());
    const Tensor ids = zeros({22, 512}, {.dtype = DType::int64});
    const Passes passes{22, staged.batch_mapping(mesh), {}, staged.strategy.microbatches()};
    const Estimate whole =
        estimate([&] { train_step(*model, optimizer, {ids, ids}, passes); }, hardware);
    CHECK(staged.seconds / whole.seconds == doctest::Approx(1).epsilon(0.01));
    CHECK(1.0 * staged.peak_bytes / whole.peak_bytes == doctest::Approx(1).epsilon(0.01));
  }

  const Workload long_row{1, 65536, true};
  const Plan roomy = find_plans(config, long_row, 1, hardware)[0];
  hardware.memory_bytes = roomy.peak_bytes * 0.8;
  const Plan tight = find_plans(config, long_row, 1, hardware)[0];
  CHECK((!roomy.recompute && tight.recompute && tight.peak_bytes <= hardware.memory_bytes));

  // Past the two key heads, each larger tp has a longer ring, so the search must give up on them.
  hardware.memory_bytes = 1000;
  const Settings shallow(write("config.json", config_of(kLlama, R"("num_hidden_layers": 1,
    "max_position_embeddings": 8192)")));
  CHECK_ERROR(OutOfMemory, find_plans(shallow, {4096, 8192}, 4096, hardware, true),
              "smallest peak");
}

TEST_CASE_FIXTURE(Models, "a plan that is misspelt or does not fit is refused by its entry") {
  const auto use = [&] {
    const Plan plan = Plan::from_json(read("plan.json"), "plan.json");
    plan.check_fits(plan.devices(), 4);
    plan.place(*model_on_meta(Settings(path() / "llama/config.json")), meta_mesh(plan.axes()));
  };
  for (const auto& [from, to, cause] : std::initializer_list<std::array<const char*, 3>>{
           {"recompute", "recompte", "recompte is an unknown key"},
           {"peak_bytes", "peak", "estimate.peak is an unknown key"},
           {"microbatches", "microbatch", "unknown key 'microbatch'"},
           {"FullySharded", "Fully", "entry 'model.embed_tokens.weight'"},
           {"true", "\"yes\"", "recompute is \"yes\""},
           {"true", R"(true, "stages": 1)", "\"stages\" is repeated"},
           {R"("stages": 2)", R"("stages": 3)", "'stages' is 3, but the model has 2 layers"},
           {R"("interleave": 1)", R"("interleave": 2)", "'interleave' is 2"},
           {R"("microbatches": 2)", R"("microbatches": 5)", "'microbatches' is 5"},
           {"Sharded(1)", "Sharded(2)", "'batch' can split only"},
           {"up_proj", "fc1", "entry 'model.layers.*.mlp.fc1.weight' matches no"}}) {
    write_plan(from, to);
    CHECK_ERROR(Error, use(), "plan.json", cause);
  }
  write_plan();
  const std::string command = "examples/llm finetune llama text.txt --plan plan.json ";
  check_refused(command + "--devices 4", "'mesh' come to 8 devices");
  check_refused(command + "--mesh dp=8", "a plan decides --mesh");
}

}  // namespace
}  // namespace examples
