// The command line. Only flags.cpp compiles CLI11, which takes longer than all the programs.
#pragma once

#include <functional>
#include <memory>

#include "common/styles.h"

namespace CLI {
class App;
}

namespace examples {

/// A variable's value when it is added is its default. A name without dashes is a required
/// argument.
class Flags {
 public:
  /// With a command, these are the flags of `PROGRAM COMMAND`.
  explicit Flags(const std::string& description, const std::string& command = {});
  ~Flags();

  void add(const std::string& name, bool& value, const std::string& help);
  void add(const std::string& name, std::string& value, const std::string& help);
  void add(const std::string& name, std::vector<std::string>& values, const std::string& help);
  void add(const std::string& name, int64_t& value, const std::string& help, int64_t least = 1);
  /// Finite and at least 0.
  void add(const std::string& name, double& value, const std::string& help);
  /// These two have no default to show.
  void add(const std::string& name, std::optional<int64_t>& value, const std::string& help,
           int64_t least = 1);
  void add(const std::string& name, std::optional<double>& value, const std::string& help);
  /// --device, which becomes "cpu" or "gpu".
  void add_device(std::string& value);

  /// Parses the arguments and runs the program as a job. Reports what it throws, and gives the exit
  /// status.
  int run(int argc, char** argv, const std::function<void()>& program);

 private:
  std::unique_ptr<CLI::App> app_;
  CLI::App* command_;  // The app itself, or its one subcommand.
  const std::string* device_ = nullptr;
};

/// The flags of the programs that place a model.
struct CommonFlags {
  int64_t devices = 0, threads = 0, seed = 0;
  std::string device = "cpu", mesh, parallel;
  int64_t usual_devices = 0;  ///< Without --devices, --mesh or mpirun.

  void add_to(Flags& flags);
  /// Sets the seed and the number of threads, and makes the mesh.
  [[nodiscard]] Parallelism apply() const;
};

}  // namespace examples
