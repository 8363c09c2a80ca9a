#include "common/flags.h"

#include <CLI/CLI.hpp>
#include <iostream>

#include "common/job.h"
#include "common/terminal.h"

namespace examples {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int>::max();

template <class T>
CLI::Option* add_option(CLI::App& app, const std::string& name, T& value, const std::string& help) {
  CLI::Option* option = app.add_option(name, value, help);
  return name.starts_with('-') ? option->capture_default_str() : option->required();
}

std::string check_at_least_0(const std::string& text) {
  const double number = std::strtod(text.c_str(), nullptr);
  return std::isfinite(number) && number >= 0 ? "" : "must be at least 0, not " + text;
}

}  // namespace

Flags::Flags(const std::string& description, const std::string& command)
    : app_(std::make_unique<CLI::App>(description)),
      command_(command.empty() ? app_.get() : app_->add_subcommand(command, description)) {}

Flags::~Flags() = default;

void Flags::add(const std::string& name, bool& value, const std::string& help) {
  command_->add_flag(name, value, help);
}

void Flags::add(const std::string& name, std::string& value, const std::string& help) {
  add_option(*command_, name, value, help);
}

void Flags::add(const std::string& name, std::vector<std::string>& values,
                const std::string& help) {
  add_option(*command_, name, values, help);
}

void Flags::add(const std::string& name, int64_t& value, const std::string& help, int64_t least) {
  add_option(*command_, name, value, help)->check(CLI::Range(least, kLargest).description(""));
}

void Flags::add(const std::string& name, double& value, const std::string& help) {
  add_option(*command_, name, value, help)->check(check_at_least_0);
}

void Flags::add(const std::string& name, std::optional<int64_t>& value, const std::string& help,
                int64_t least) {
  command_->add_option(name, value, help)->check(CLI::Range(least, kLargest).description(""));
}

void Flags::add(const std::string& name, std::optional<double>& value, const std::string& help) {
  command_->add_option(name, value, help)->check(check_at_least_0);
}

void Flags::add_device(std::string& value) {
  add_option(*command_, "--device", value, "The kind of device to run on")
      ->transform(CLI::IsMember({"cpu", "gpu"}, CLI::ignore_case));
  device_ = &value;
}

int Flags::run(int argc, char** argv, const std::function<void()>& program) {
  try {
    app_->parse(argc, argv);
    if (device_ != nullptr && *device_ == "gpu") use_gpus(argv);
    run_as_job(program);
    return 0;
  } catch (const CLI::Success& asked_for_help) {
    return app_->exit(asked_for_help);
  } catch (const CLI::ParseError& error) {
    std::cerr << "error: " << printable(error.what()) << "; see --help\n";
    return 2;
  } catch (const std::exception& error) {
    std::cout.flush();
    std::cerr << "error: " << printable(error.what()) << '\n';
    return 1;
  }
}

void CommonFlags::add_to(Flags& flags) {
  flags.add_device(device);
  flags.add("--parallel", parallel,
            "none, or a list of data, fsdp, tensor, and for a GPT vocabulary, sequence and auto "
            "(default: what the mesh's axes stand for)");
  flags.add("--devices", devices,
            "Devices for one style; 0 means one for each process, or else two if there is a style",
            0);
  flags.add("--mesh", mesh,
            "Instead of --devices, as in dp=2,tp=2: dp is for data and tp for tensor, and for a "
            "GPT pp is for stages, cp for positions and ep for experts");
  flags.add("--threads", threads, "Threads to use, or 0 for one on each core", 0);
  flags.add("--seed", seed, "Decides the initial weights and the order of the data", 0);
}

Parallelism CommonFlags::apply() const {
  if (threads > 0) set_num_threads(static_cast<int>(threads));
  manual_seed(seed);
  const int64_t usual = process_count() > 1 ? process_count() : usual_devices;
  Parallelism chosen =
      Parallelism::from_flags(mesh, parallel, devices > 0 ? devices : usual, job_mesh);
  if (!mesh.empty() && devices > 0 && chosen.batch_mapping().mesh().size() != devices) {
    throw ValueError("--mesh " + mesh + " does not have --devices " + std::to_string(devices) +
                     "; leave one of them out");
  }
  if (chosen.mesh() || device == "cpu") return chosen;
  return {job_mesh({{"dp", process_count()}}), "none"};
}

}  // namespace examples
