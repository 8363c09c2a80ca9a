// examples/llm, on tiny models. scripts/check_llm.py compares many more with `transformers`.
#include <cmath>
#include <cstring>
#include <numeric>

#include "llm/config.h"
#include "llm/folder.h"
#include "llm/lora.h"
#include "llm/placing.h"
#include "llm/training.h"
#include "tests/examples/llm_models.h"

namespace examples {
namespace {

// The answers are those of `transformers`, from the same folders.
TEST_CASE_FIXTURE(Models, "each family gives the logits that transformers gives") {
  const std::string stretched = R"("factor": 4, "original_max_position_embeddings": 16)";
  const std::pair<std::string, Numbers> cases[] = {
      {config_of(kGpt2), {-1.63212, 0.60202, 0.03921}},
      {config_of(kLlama), {-0.63615, -0.73912, 0.29876}},
      {config_of(kLlama, R"("attention_bias": true, "mlp_bias": true, "tie_word_embeddings": true,
         "rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2})"),
       {-0.23850, 1.15753, -0.22938}},
      {config_of(kLlama, R"("head_dim": 8, "rope_parameters": {"rope_type": "llama3",
         "rope_theta": 50, "low_freq_factor": 0.5, "high_freq_factor": 2, )" +
                             stretched + "}"),
       {-0.04679, 0.22714, 0.04064}},
      {config_of(kLlama, R"("model_type": "mistral", "sliding_window": 3)"),
       {-0.54411, -0.79207, 0.38282}},
      {config_of(kLlama, R"("model_type": "qwen2", "use_sliding_window": true, "sliding_window": 3,
         "max_window_layers": 1, "rope_scaling": {"type": "yarn", )" +
                             stretched + "}"),
       {-0.28037, 0.19401, -0.06678}}};
  const Ids prompt{3, 1, 4, 1, 5, 9, 2, 6};
  for (const auto& [config, expected] : cases) {
    INFO(config);
    write_model("model", config);
    const auto model = load_model(path() / "model");
    CHECK_VALUES((*model)(unsqueeze(tensor(prompt), 0))(0, -1, Slice{0, 3}), expected, 1e-4);

    // With a cache and in a batch, each prompt gets what it gets from whole passes alone.
    const std::vector<Ids> prompts{{7}, prompt, {2, 7, 1}};
    const std::vector<Continuation> batch = continue_prompts(*model, prompts, {.tokens = 4});
    for (size_t row = 0; row < prompts.size(); ++row) {
      Ids text = prompts[row];
      for (int i = 0; i < 4; ++i) {
        text.push_back(argmax((*model)(unsqueeze(tensor(text), 0))(0, -1)).item<int64_t>());
      }
      CHECK(batch[row].ids == Ids(text.end() - 4, text.end()));
    }
  }
}

TEST_CASE("sampling follows the temperature, top-k, top-p and the penalty") {
  std::vector<float> logits;
  for (const double probability : {0.1, 0.4, 0.2, 0.3}) logits.push_back(std::log(probability));
  const auto shares = [&](const Sampling& sampling) {
    std::mt19937_64 random(1);
    Numbers counts(4);
    for (int i = 0; i < 4000; ++i)
      counts.at(sample(logits, {1, 1}, sampling, random)) += 1 / 4000.0;
    return tensor(counts);
  };
  CHECK_VALUES(shares({}), Numbers{0, 1, 0, 0});
  CHECK_VALUES(shares({.repetition_penalty = 1.5}), Numbers{0, 0, 0, 1});
  CHECK_VALUES(shares({.repetition_penalty = 1.2}), Numbers{0, 1, 0, 0});  // It counts once.
  CHECK_VALUES(shares({.temperature = 1}), Numbers{0.1, 0.4, 0.2, 0.3}, 0.02);
  CHECK_VALUES(shares({.temperature = 0.5}), Numbers{1 / 30., 16 / 30., 4 / 30., 9 / 30.}, 0.02);
  CHECK_VALUES(shares({.temperature = 1, .top_k = 2}), Numbers{0, 4 / 7., 0, 3 / 7.}, 0.02);
  CHECK_VALUES(shares({.temperature = 1, .top_p = 0.75}), Numbers{0, 4 / 9., 2 / 9., 3 / 9.}, 0.02);
  CHECK_VALUES(shares({.temperature = 1, .top_k = 2, .top_p = 0.5}), Numbers{0, 1, 0, 0});
  logits[2] = NAN;
  CHECK_ERROR(ValueError, shares({}), "not finite");
}

TEST_CASE_FIXTURE(Models, "each prompt of a batch has its own draws and its own end") {
  using End = Continuation::End;
  const auto model = load_model(path() / "gpt2");
  const std::vector<Ids> prompts{{1, 2}, Ids(29, 5), {9}};
  GenerationOptions options{.tokens = 6, .sampling = {.temperature = 1}, .seed = 3};
  const Ids endless = continue_prompts(*model, {prompts[2]}, options)[0].ids;
  options.end_tokens = {endless[2]};
  const std::vector<Continuation> batch = continue_prompts(*model, prompts, options);
  for (size_t row = 0; row < prompts.size(); ++row) {
    CHECK(batch[row].ids == continue_prompts(*model, {prompts[row]}, options)[0].ids);
  }
  CHECK((batch[1].end == End::full_context && batch[1].ids.size() == 3));
  CHECK((batch[2].end == End::end_token && batch[2].ids == Ids{endless[0], endless[1]}));
  options.seed = 4;
  CHECK(continue_prompts(*model, {prompts[0]}, options)[0].ids != batch[0].ids);
  CHECK_ERROR(ValueError, (*model)(zeros({1, 33}, {.dtype = DType::int64})), "at most 32 tokens");
}

TEST_CASE_FIXTURE(Models, "LoRA trains only its adapters, and merging keeps the loss") {
  Ids ids(20);
  std::iota(ids.begin(), ids.end(), 0);
  const Windows windows = windows_of(ids, 8);
  CHECK_VALUES(windows.next_ids(2), Numbers{17, 18, 19, -100, -100, -100, -100, -100});
  for (const std::string family : {"llama", "gpt2"}) {
    const auto model = load_model(path() / family);
    const double before = evaluate(*model, windows, {});
    Lora lora(*model, 2, 4);
    CHECK(evaluate(*model, windows, {.rows = 2}) == doctest::Approx(before));
    optim::AdamW optimizer(lora.parameters(), {.lr = 0.03});
    for (int step = 0; step < 5; ++step) train_step(*model, optimizer, windows, {.rows = 3});
    const double after = evaluate(*model, windows, {});
    CHECK(after < before - 0.05);
    for (const auto& [name, value] : weights(family)) {
      CHECK_VALUES(model->state_dict().at(name), value, 0);
    }
    lora.merge();
    CHECK(evaluate(*model, windows, {}) == doctest::Approx(after));
  }
}

TEST_CASE_FIXTURE(Models, "llm learns a text, and continues it in whole, harmless characters") {
  CHECK(run("examples/llm tokenize llama prompt.txt").text == "111 110 10\n");
  const Outcome tuning =
      run("examples/llm finetune llama text.txt --steps 60 --lr 0.03 --sequence 13");
  CHECK(held_out_of(tuning).back() < held_out_of(tuning).front() / 5);
  CHECK(!exists(path() / "text-tuned/checkpoint.safetensors"));

  write("windows.txt", "\xEF\xBB\xBFon\r\n");
  for (const std::string flags : {"prompt.txt", "windows.txt --dtype bfloat16",
                                  "prompt.txt --mesh dp=2,tp=2 --parallel fsdp,sequence"}) {
    CHECK(run("examples/llm generate text-tuned --tokens 11 " + flags)
              .text.starts_with("one? tw\xC3\xB6\none\n"));
  }
  write("lines.txt", "on\n\ntw");
  CHECK(run("examples/llm generate text-tuned lines.txt --lines --tokens 2")
            .text.starts_with("==> lines.txt:1 <==\none?\n==> lines.txt:3 <==\ntw\xC3\xB6\n"));

  write("text-tuned/generation_config.json", R"({"eos_token_id": [0, 32], "num_beams": 4})");
  CHECK(run("examples/llm generate text-tuned prompt.txt --ids")
            .text.starts_with("warning: the folder's generation setting num_beams is not "
                              "implemented\n101 27\n"));
  CHECK(run("examples/llm generate gpt2 prompt.txt").text.find("at most 32 tokens") !=
        std::string::npos);
  check_refused("examples/llm generate gpt2 text.txt", "text.txt has 119 tokens");
}

TEST_CASE_FIXTURE(Models, "llm finetune gets the same losses in every style, and saves its model") {
  for (const std::string flags : {"llama", "gpt2 --lora 2"}) {
    INFO(flags);
    const Outcome alone = finetune(flags);
    CHECK(held_out_of(finetune("tuned" + std::to_string(runs))).front() ==
          held_out_of(alone).back());
    for (const char* style : {" --devices 3 --parallel tensor", " --mesh dp=2,tp=2 --parallel auto",
                              " --mesh dp=2,tp=2 --parallel fsdp,sequence --recompute",
                              " --mesh pp=2,dp=2,cp=2 --parallel fsdp --recompute"}) {
      check_same_run(finetune(flags + style), alone);
    }
    const Outcome narrow = finetune(flags + " --bf16");
    check_same_run(narrow, alone, 2e-2);
    CHECK(losses_of(narrow) != losses_of(alone));
  }
  check_same_run(finetune("llama --batch 1 --accumulate 4"), finetune("llama"));
}

TEST_CASE_FIXTURE(Models, "stages and a split sequence give one device's gradients") {
  write_model("deep", config_of(kLlama, R"("num_hidden_layers": 5, "attention_dropout": 0.1)"));
  Ids ids(33);
  std::iota(ids.begin(), ids.end(), 0);
  const Windows windows = windows_of(ids, 7);  // The last row has padding.
  struct Layout {
    const char *model, *mesh, *styles;
    int64_t interleave;
  };
  for (const Layout& layout : {Layout{"deep", "pp=2,cp=3", "", 2},
                               Layout{"gpt2", "tp=2,pp=2,dp=2,cp=2", "fsdp,sequence", 1},
                               Layout{"llama", "cp=2,tp=2,pp=2", "auto", 1}}) {
    INFO(layout.mesh);
    // At a rate of 1, a step subtracts the clipped gradient.
    const auto step = [&](const Parallelism& parallelism, int64_t interleave, int64_t parts) {
      const auto model = load_model(path() / layout.model, DType::float32, parallelism, interleave);
      optim::SGD optimizer(model->parameters(), {.lr = 1});
      const Passes passes{3, parallelism.batch_mapping(), {}, parts};
      manual_seed(1);
      const double loss = train_step(*model, optimizer, windows, passes);
      return std::pair(Numbers{loss, evaluate(*model, windows, passes)}, model->state_dict());
    };
    const auto [wanted_losses, wanted] = step({}, 1, 1);
    const auto [losses, weights] =
        step(Parallelism::from_flags(layout.mesh, layout.styles), layout.interleave, 2);
    check_losses(losses, wanted_losses);
    for (const auto& [name, value] : wanted) CHECK_VALUES(weights.at(name), value, 2e-6);
  }
}

TEST_CASE_FIXTURE(Models, "a training step runs on meta from config.json, and gathers nothing") {
  const Parallelism parallelism = Parallelism::from_flags("pp=2,dp=2,cp=4", "", 0, meta_mesh);
  const auto model = [&] {
    const DefaultDeviceGuard without_memory(meta());
    return make_model(Settings(path() / "llama/config.json"));
  }();
  place_on_meta(*model, parallelism);
  optim::AdamW optimizer(model->parameters());
  const Tensor ids = zeros({8, 32}, {.dtype = DType::int64});
  const CollectiveLog log;
  CHECK(train_step(*model, optimizer, {ids, ids}, {4, parallelism.batch_mapping(), {}, 2}) == 0);
  CHECK(testing::count_of(log, Collective::permute) > 0);
  CHECK(testing::count_of(log, Collective::all_gather) == 0);
  CHECK(testing::count_of(log, Collective::all_to_all) == 0);
}

TEST_CASE_FIXTURE(Models, "a model that does not fit one device is fine-tuned on several") {
  write_model("wide", config_of(kLlama, R"("hidden_size": 64, "intermediate_size": 256)"));
  check_refused("examples/llm finetune wide text.txt --sequence 7 --memory-limit 1", "try --lora");
  CHECK(losses_of(finetune("wide --memory-limit 1 --devices 4 --parallel fsdp")).size() == 4);
}

TEST_CASE_FIXTURE(Models, "a killed run resumes with the same losses, and only as the same run") {
  for (const std::string model : {"gpt2", "llama --lora 2"}) {
    const std::string command =
        "examples/llm finetune --sequence 7 --steps 12 --save-every 2 " + model + " text.txt ";
    const Outcome unbroken = run(command + "--output unbroken");
    // A limit on the size of its output kills it after a few steps.
    fs::resize_file(write("log", ""), (1 << 20) - 450);
    write("kill.sh", "ulimit -c 0 -f 1024; \"$PROGRAMS\"/" + command + ">>log");
    CHECK(attempt("kill.sh", "bash ").status != 0);

    check_refused(command + "--lr 0.5", "another run, in which --lr was");
    const std::string text = read("text.txt");
    write("text.txt", "O" + text.substr(1));
    check_refused(command, "the text's checksum");
    write("text.txt", text);

    write("text-tuned/model.safetensors", "mine");
    check_refused(command, "model.safetensors is not from this run");
    fs::rename(path() / "text-tuned/model.safetensors", path() / "text-tuned/notes");

    fs::copy(path() / "text-tuned", path() / "staged");
    const Outcome resumed = run(command);
    check_losses(losses_of(run(command + "--output staged --mesh pp=2,cp=2")), losses_of(resumed));
    const Numbers all = losses_of(unbroken);
    const auto done = static_cast<int>(resumed.numbers_after("resuming after step ").at(0));
    CHECK(losses_of(resumed) == Numbers(all.begin() + done, all.end()));
    CHECK(read("text-tuned/model.safetensors") == read("unbroken/model.safetensors"));
    check_refused(command, "text-tuned already has files");
    for (const char* folder : {"unbroken", "text-tuned", "staged"}) fs::remove_all(path() / folder);
  }
  check_refused("examples/llm finetune gpt2 text.txt --output ./gpt2/",
                "would overwrite the model");
}

TEST_CASE_FIXTURE(Models, "a run has its folder to itself, and can repeat a save that failed") {
  const std::string command =
      "examples/llm finetune llama text.txt --steps 1 --lora 2 --output out";
  fs::create_directory(path() / "out");
  CHECK(
      attempt(command, std::string("flock out ") + kPrograms).text.find("another run is writing") !=
      std::string::npos);

  // The adapters fit this limit on a file's size, and the model does not.
  write("kill.sh", "ulimit -c 0 -f 16; \"$PROGRAMS\"/" + command);
  CHECK(attempt("kill.sh", "bash ").status != 0);
  CHECK(exists(path() / "out/adapter"));
  CHECK(!exists(path() / "out/config.json"));
  check_refused(command + " --lr 0.5", "already has files");
  CHECK(losses_of(run(command)).size() == 1);
  check_refused(command, "already has files");

  // A run whose save left nothing has no claim on the folder once another has used it.
  const std::string whole = "examples/llm finetune llama text.txt --steps 1 --output next";
  write("kill.sh", "ulimit -c 0 -f 16; \"$PROGRAMS\"/" + whole);
  CHECK(attempt("kill.sh", "bash ").status != 0);
  CHECK(losses_of(run(whole + " --lr 0.5")).size() == 1);
  check_refused(whole, "already has files");
}

TEST_CASE_FIXTURE(Models, "a setting that is not implemented is refused by name") {
  for (const auto& [base, more, cause] : std::initializer_list<std::array<const char*, 3>>{
           {kLlama, R"("model_type": "gemma")", R"(model_type is "gemma")"},
           {kLlama, R"("hidden_act": "relu")", R"(hidden_act is "relu")"},
           {kLlama, R"("quantization_config": {"bits": 4})", "quantization_config: not impl"},
           {kLlama, R"("sliding_window": 4)", "sliding_window: not implemented"},
           {kLlama, R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
           {kLlama, R"("rope_interleaved": true)", "rope_interleaved is true"},
           {kLlama, R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type is "dynamic")"},
           {kLlama, R"("rope_parameters": {"factor": 2})", "rope_parameters.factor: not impl"},
           {kLlama, R"("model_type": "qwen2", "layer_types": ["a", "b"])", "layer_types is"},
           {kLlama, R"("num_key_value_heads": 3)", "num_key_value_heads is 3"},
           {kLlama, R"("num_hidden_layers": 1e9)", "num_hidden_layers is"},
           {kGpt2, R"("n_layer": "2")", R"(n_layer is "2")"},
           {kGpt2, R"("scale_attn_by_inverse_layer_idx": true)", "inverse_layer_idx is true"},
           {kGpt2, R"("add_cross_attention": true)", "add_cross_attention is true"},
           {kGpt2, R"("n_special": 2, "predict_special_tokens": true)", "n_special is 2"},
           {kGpt2, R"("n_layer": )", "is cut off"}}) {
    write("llama/config.json", config_of(base, more));
    CHECK_ERROR(FormatError, load_model(path() / "llama"), "llama/config.json", cause);
  }
  write("llama/config.json", "{\"caf\xE9\": 1}");  // The message must not repeat that byte.
  CHECK_THROWS_WITH(
      load_model(path() / "llama"),
      ((path() / "llama/config.json").string() + " is cut off, or is not JSON in UTF-8, at byte 7")
          .c_str());
  write("llama/config.json",
        "\xEF\xBB\xBF" + config_of(kLlama, "\r\n\"_name_or_path\": \"x\", \"rope_scaling\": null"));
  CHECK(load_model(path() / "llama")->context == 32);
}

TEST_CASE_FIXTURE(Models, "weights load from older and split files, and a damaged one is named") {
  const auto load = [&] { return load_model(path() / "gpt2"); };
  const Tensor ids = tensor<int64_t>({{3, 1, 4}});
  const Tensor expected = (*load())(ids);
  StateDict head_only = weights("gpt2");
  head_only.erase("transformer.wte.weight");
  write_model("other", config_of(kGpt2, R"("n_special": 0, "predict_special_tokens": true)"));
  save_weights("other", head_only);
  CHECK_VALUES((*load_model(path() / "other"))(ids), expected, 0);

  StateDict older{{"h.0.attn.bias", ones({4, 4})}};
  std::string index = R"({"weight_map": {"h.0.attn.bias": "part.safetensors")";
  for (const auto& [name, value] : weights("gpt2")) {
    if (!name.starts_with("transformer.")) continue;
    older[name.substr(12)] = value;
    index += ", \"" + name.substr(12) + R"(": "part.safetensors")";
  }
  save_weights("gpt2", older);
  CHECK_VALUES((*load())(ids), expected, 0);

  write("gpt2/config.json", config_of(kGpt2, R"("n_layer": 1)"));
  CHECK_ERROR(FormatError, load(), "model.safetensors does not match config.json", "h.1.");
  write("gpt2/config.json", config_of(kGpt2, R"("n_layer": 3)"));
  CHECK_ERROR(FormatError, load(), "model.safetensors does not match config.json", "h.2.");
  write("gpt2/config.json", config_of(kGpt2));

  const std::string whole = read("gpt2/model.safetensors");
  write("gpt2/model.safetensors", whole.substr(0, whole.size() - 100));
  CHECK_ERROR(FormatError, load(), "gpt2/model.safetensors");
  fs::remove(path() / "gpt2/model.safetensors");
  CHECK_ERROR(IoError, load(), "gpt2/model.safetensors is missing");
  write("gpt2/model.safetensors.index.json", index + "}}");
  CHECK_ERROR(Error, load(), "gpt2/part.safetensors");
  write("gpt2/part.safetensors", whole);
  CHECK_VALUES((*load())(ids), expected, 0);
}

TEST_CASE_FIXTURE(Models, "llm names a text or a flag that it cannot use") {
  write("latin.txt", "caf\xE9 au lait");
  write("short.txt", "one");
  check_refused("examples/llm finetune llama latin.txt", "latin.txt");
  check_refused("examples/llm finetune llama short.txt", "short.txt has only 3 tokens");
  check_refused("examples/llm finetune llama text.txt --sequence 33", "at most 32 tokens");
  check_refused("examples/llm finetune llama text.txt --lr 1e38", "not finite");
  check_refused("examples/llm finetune llama text.txt --lr 1e38 --steps 1", "loss is not finite");
  check_refused("examples/llm generate llama prompt.txt --dtype int8", "not 'int8'");
  check_refused("examples/llm finetune llama text.txt --mesh pp=3", "has 2 layers");
  check_refused("examples/llm finetune llama text.txt --interleave 2", "the axis pp");
  check_refused("examples/llm finetune llama text.txt --mesh ep=2", "this model has none");
  check_refused("examples/llm generate llama prompt.txt --mesh cp=2", "are for finetune");
  check_refused("examples/llm generate nowhere prompt.txt", "nowhere/config.json");
  check_refused("examples/llm generate llama prompt.txt --mesh dp=2 --devices 3", "--devices 3");
  check_refused("examples/llm generate llama prompt.txt --logits text.txt", "holds something else");
  write("gpt2/generation_config.json", R"({"eos_tok)");
  check_refused("examples/llm finetune gpt2 text.txt", "generation_config.json is cut off");
  write("gpt2/tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
  check_refused("examples/llm tokenize gpt2 prompt.txt", "git lfs pull");
  check_refused("examples/llm train", "llm finetune FOLDER FILE");
  write("short.txt", "once");
  CHECK(losses_of(run("examples/llm finetune llama short.txt")).size() == 3);
}

// CTest runs this where there is MPI, and where there is the stand-in for CUDA.
TEST_CASE_FIXTURE(Models, "llm gives the same results elsewhere" * doctest::skip()) {
  const char* launcher = std::getenv("LAUNCHER");
  const auto elsewhere = [&](const std::string& command) {
    if (launcher == nullptr) return run("tests/cuda/llm_on_stand_in " + command);
    return run("examples/llm " + command, launcher + std::string(" ") + kPrograms);
  };
  const std::string device = launcher == nullptr ? " --device gpu" : "";
  const std::string where = device + " --mesh dp=2,tp=2 --parallel fsdp,vocabulary";
  const std::string tuning = "finetune --sequence 7 --steps 4 --lr 0.01";
  write("plan0.json", R"x({"strategy": {"microbatches": 1, "batch": {"dp": "Sharded(0)"},
    "mesh": [{"name": "dp", "size": 2}, {"name": "tp", "size": 2}], "tensors": [
      {"name": "*norm.weight", "on": {"dp": "FullySharded"}},
      {"name": "*.o_proj.weight", "on": {"dp": "FullySharded", "tp": "Sharded(1)"}},
      {"name": "*.down_proj.weight", "on": {"dp": "FullySharded", "tp": "Sharded(1)"}},
      {"name": "*", "on": {"dp": "FullySharded", "tp": "Sharded(0)"}}]}})x");
  // The first process's plan counts, though the second has another.
  write("plan1.json", "{}");
  write("own.sh", R"(exec "$PROGRAMS"/examples/llm "$@" --plan plan${PMIX_RANK:-$PMI_RANK}.json)");
  const auto by_plan = [&](const std::string& command) {
    if (launcher == nullptr) return elsewhere(command + device + " --plan plan0.json");
    return run(" sh own.sh " + command, launcher);
  };
  // A launcher may mix the remarks into the text.
  const std::string quietly = " 2>remarks | cat";
  const std::string sampling =
      "generate text-tuned prompt.txt text-tuned/start --ids --top-k 9 --tokens 5";
  const std::string expected = "examples/llm " + sampling + quietly;
  const std::string actual = sampling + where + quietly;

  for (const std::string model : {" llama --save-every 2", " gpt2 --lora 2 --save-every 2"}) {
    const std::string command = tuning + model + " text.txt";
    const Outcome there =
        model.starts_with(" llama") ? by_plan(command) : elsewhere(command + where);
    check_same_run(there, finetune(model));
    CHECK(held_out_of(finetune("text-tuned")).front() ==
          doctest::Approx(held_out_of(there).back()));
    write("text-tuned/start", "one two");
    write("text-tuned/generation_config.json", R"({"eos_token_id": []})");
    const std::string ids = run(expected).text;
    CHECK(std::ranges::count(ids, ' ') == 8);
    CHECK(elsewhere(actual).text == ids);
    fs::remove_all(path() / "text-tuned");
  }

  // Each of two processes holds one stage. The table is tied, and the adapters are saved too.
  if (launcher == nullptr) return;  // The stand-in would take long to compile this run's kernels.
  const std::string staged = " gpt2 --lora 2 --save-every 2";
  const Outcome there = elsewhere("finetune --sequence 7 --steps 4 --lr 0.01 --mesh pp=2,cp=3" +
                                  staged + " text.txt");
  check_same_run(there, finetune(staged));
  CHECK(held_out_of(finetune("text-tuned")).front() == doctest::Approx(held_out_of(there).back()));

  // The middle one of three stages lies in both processes, and the second gets no position of it.
  write_model("deep", config_of(kLlama, R"("num_hidden_layers": 3)"));
  const std::string narrow = "finetune --sequence 1 --steps 4 --lr 0.01 deep text.txt --output ";
  check_same_run(elsewhere(narrow + "three --mesh pp=3,cp=2"),
                 run("examples/llm " + narrow + "one"));

  // The middle one of three processes holds all of both stages. The launcher ends with its count.
  const std::string three = std::string(launcher).substr(0, std::strlen(launcher) - 1) + "3 ";
  const Outcome shared =
      run("examples/llm " + tuning + " llama text.txt --mesh pp=2,dp=3 --output shared",
          three + kPrograms);
  CHECK(held_out_of(finetune("shared")).front() == doctest::Approx(held_out_of(shared).back()));

  check_same_run(
      elsewhere(tuning + " llama text.txt --output found --parallel search --hardware h100"),
      finetune("llama"));
}

}  // namespace
}  // namespace examples
