// Jobs whose processes fall out of step. That ends a session, so each case opens its own.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <mpi.h>

#include <atomic>
#include <map>
#include <thread>

#include "tests/mpi/own_session.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/staged_model.h"

using namespace testing;

namespace {

std::atomic<int> open_requests = 0;

// Training as a list of calls, each of which bears on what a later one communicates.
class Program {
 public:
  static constexpr int kCallsInStep = 5, kCalls = 3 * kCallsInStep + 1;
  static constexpr int kForward = 1;

  /// The mesh has the axes "dp" and "tp".
  Program(const DeviceMesh& mesh, bool fully_shards)
      : rows_(DeviceMapping::from_spec(mesh, {"dp"})),
        model_(seeded_model()),
        optimizer_(model_.parameters(), {.lr = 0.5}) {
    nn::shard(model_, mesh, {{"weight", {Replicated{}, Sharded{0}}}});
    if (fully_shards) nn::fully_shard(model_, "dp");
  }

  void call(int number) {
    if (number == kCalls - 1) return read(number, mean(model_(x_)));
    switch (number % kCallsInStep) {
      case 0: return load(number);
      case kForward: return read(number, loss_ = cross_entropy(model_(x_), labels_));
      case 2: optimizer_.zero_grad(); return loss_.backward();
      case 3: return optimizer_.step();
      default: return read(number, sum(square(model_(x_))));
    }
  }

  /// Makes this process's labels bad, behind the library's back.
  void spoil_labels() const {
    const Tensor own = labels_.local(labels_.mapping().mesh().local_positions()[0]);
    *own.unsafe_ptr<int64_t>() = 99;
  }

  std::map<int, double> numbers;  // What each call has read.

 private:
  static nn::Linear seeded_model() {
    manual_seed(1);
    return {3, 4};
  }
  void load(int number) {
    x_ = Dice(number).uniform({12, 3}).to(DType::float32).to(rows_);
    labels_ = Dice(number).uniform({12}, 0, 4).to(DType::int64).to(rows_);
  }
  void read(int number, const Tensor& x) { numbers[number] = x.item<double>(); }

  DeviceMapping rows_;
  nn::Linear model_;
  optim::SGD optimizer_;
  Tensor x_, labels_, loss_;
};

enum class Fault : uint8_t { skip, add, reorder, exception, bad_label, full_device, count };

// The process catches what it can, and goes on as if nothing had happened.
void run_with_fault(Program& program, Fault fault, int at) {
  for (int number = 0; number < at; ++number) program.call(number);
  if (fault == Fault::add) {
    for (int time = 0; time < 2; ++time) program.call(at);
  } else if (fault == Fault::reorder) {
    program.call(at + 1);
    program.call(at++);
  } else if (fault == Fault::exception) {
    throw IoError("the mishap");
  } else if (fault == Fault::bad_label) {
    program.spoil_labels();
    CHECK_THROWS_AS(program.call(at), IndexError);
  } else if (fault == Fault::full_device) {
    set_memory_limit(cpu(), 0);
    CHECK_THROWS_AS(program.call(at), OutOfMemory);
    set_memory_limit(cpu(), std::nullopt);
  }
  for (int number = at + 1; number < Program::kCalls; ++number) program.call(number);
}

}  // namespace

// MPI's profiling interface lets a program stand between the library and MPI.
#define COUNTED(name, parameters, arguments) \
  extern "C" int name parameters {           \
    ++open_requests;                         \
    return P##name arguments;                \
  }
COUNTED(MPI_Isend,
        (const void* a, int n, MPI_Datatype t, int to, int tag, MPI_Comm c, MPI_Request* r),
        (a, n, t, to, tag, c, r))
COUNTED(MPI_Ibcast, (void* a, int n, MPI_Datatype t, int root, MPI_Comm c, MPI_Request* r),
        (a, n, t, root, c, r))
COUNTED(MPI_Iallreduce,
        (const void* a, void* b, int n, MPI_Datatype t, MPI_Op op, MPI_Comm c, MPI_Request* r),
        (a, b, n, t, op, c, r))
COUNTED(MPI_Iallgatherv,
        (const void* a, int n, MPI_Datatype s, void* b, const int* m, const int* at, MPI_Datatype t,
         MPI_Comm c, MPI_Request* r),
        (a, n, s, b, m, at, t, c, r))
COUNTED(MPI_Ialltoallv,
        (const void* a, const int* n, const int* from, MPI_Datatype s, void* b, const int* m,
         const int* to, MPI_Datatype t, MPI_Comm c, MPI_Request* r),
        (a, n, from, s, b, m, to, t, c, r))

extern "C" int MPI_Test(MPI_Request* request, int* flag, MPI_Status* status) {
  const int result = PMPI_Test(request, flag, status);
  if (*flag != 0) --open_requests;
  return result;
}

TEST_CASE("no request stays open after a device fills up in the middle of a collective") {
  const Tensor values = ones({96, 96});
  for (int trial = 0; trial < 8; ++trial) {
    INFO("trial ", trial);
    const int kind = trial % 4;
    in_session([&](const DeviceMapping& rows) {
      const DeviceMesh mesh = rows.mesh();
      const Tensor x = values.to(kind < 2 ? rows : DeviceMapping(mesh, {Partial{}}));
      const DeviceMapping target = kind % 2 == 0 ? DeviceMapping(mesh) : split_on(mesh, 1);
      // Of one process, or of all but one. It has room for the result, and not for MPI's buffer.
      if ((world_rank() == 1) == (trial < 4)) {
        const int64_t result = values.numel() * 4 / (kind % 2 == 0 ? 1 : world_size());
        release_cached_memory(cpu());
        set_memory_limit(cpu(), memory_stats(cpu()).live_bytes + result + 2048);
        CHECK_THROWS_AS(static_cast<void>(x.to(target)), OutOfMemory);
        set_memory_limit(cpu(), std::nullopt);
      } else {
        CHECK_ERROR(DeviceError, x.to(target), "failed while process");
        CHECK_GT(open_requests, 0);
      }
    });
    CHECK_EQ(open_requests, 0);
  }
}

TEST_CASE("processes that wait for each other on different meshes get an error") {
  if (world_size() < 3) return;
  for (const bool is_first_use : {true, false}) {
    for (const bool is_ring : {true, false}) {
      in_session([&](const DeviceMapping& rows) {
        const std::vector<Device>& all = rows.mesh().devices();
        const auto sum_in_pair = [&](int first) {
          const DeviceMesh pair({all[first], all[(first + 1) % 3]}, {2}, {"x"});
          return sum(ones({4}, {.on = split_on(pair, 0)}));
        };
        const int rank = world_rank();
        for (int first = 0; first < 3 && !is_first_use; ++first) {
          if (rank == first || rank == (first + 1) % 3)
            CHECK_VALUES(sum_in_pair(first), Numbers{4});
        }
        const bool is_in_pair = is_ring ? rank < 3 : rank == 0;
        CHECK_ERROR(DeviceError, is_in_pair ? sum_in_pair(rank) : sum(ones({4}, {.on = rows})),
                    "wait for each other");
      });
      CHECK_EQ(open_requests, 0);
    }
  }
}

TEST_CASE("on a mesh of some processes, one may be slow but may not leave") {
  if (world_size() < 3) return;
  for (const bool leaves : {true, false}) {
    in_session([&](const DeviceMapping& rows) {
      const std::vector<Device>& all = rows.mesh().devices();
      const DeviceMapping pair = split_on(DeviceMesh({all[0], all[1]}, {2}, {"x"}), 0);
      if (leaves) {
        if (world_rank() == 0) CHECK_ERROR(DeviceError, sum(ones({4}, {.on = pair})), "1 ended");
        return;
      }
      for (int time = 0; time < 2; ++time) {
        if (world_rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(1500));
        if (world_rank() < 2) CHECK_VALUES(sum(ones({4}, {.on = pair})), Numbers{4});
        CHECK_VALUES(sum(ones({5}, {.on = rows})), Numbers{5});
      }
    });
  }
}

TEST_CASE("a call that one process skips, adds, reorders or fails is an error in all") {
  Program reference(cpu_mesh({{"dp", 1}, {"tp", 1}}), false);
  for (int number = 0; number < Program::kCalls; ++number) reference.call(number);

  const int64_t tp = world_size() == 4 ? 2 : 1;
  Dice dice(world_size());
  for (int trial = 0; trial < 72; ++trial) {
    const auto fault = static_cast<Fault>(trial % static_cast<int>(Fault::count));
    const int64_t culprit = dice.below(world_size());
    const bool fully_shards = dice.below(2) == 0;
    auto at = static_cast<int>(dice.below(Program::kCalls - 2));
    if (fault == Fault::bad_label || fault == Fault::full_device) {
      at += Program::kForward - at % Program::kCallsInStep;
    }
    INFO("trial ", trial, ": process ", culprit, " at call ", at);

    const mpi::Session session;
    Program program(session.cpu_mesh({{"dp", world_size() / tp}, {"tp", tp}}), fully_shards);
    std::string message;
    try {
      if (session.rank() == culprit) run_with_fault(program, fault, at);
      for (int number = 0; session.rank() != culprit && number < Program::kCalls; ++number) {
        program.call(number);
      }
    } catch (const Error& error) {
      message = error.what();
    }
    INFO(message);
    CHECK_FALSE(message.empty());
    if (session.rank() != culprit) CHECK(message.find("process") != std::string::npos);
    for (const auto& [number, value] : program.numbers) {
      CHECK(value == doctest::Approx(reference.numbers.at(number)).epsilon(1e-5));
    }
  }
}

TEST_CASE("a metric of one process is not summed with the others' loss") {
  using Metric = Tensor (*)(const Tensor& x, const Tensor& y);
  const std::array<Metric, 4> metrics{
      [](const Tensor& x, const Tensor&) { return x(Slice{}, 0) * 100; },
      [](const Tensor& x, const Tensor&) { return x(Slice{}, 1) * 2; },
      [](const Tensor& x, const Tensor&) { return x(Slice{}, 0) + 2; },
      [](const Tensor&, const Tensor& y) { return y(Slice{}, 0) * 2; }};
  for (const Metric metric : metrics) {
    in_session([&](const DeviceMapping& rows) {
      const Tensor x = ones({8, 2}).to(rows), y = zeros({8, 2}).to(rows);
      CHECK_ERROR(DeviceError, sum(world_rank() == 0 ? metric(x, y) : x(Slice{}, 0) * 2),
                  "processes 0 and 1", "not with the same tensor", "if (rank == 0)");
      CHECK_ERROR(DeviceError, sum(x), "out of step");
    });
  }
}

TEST_CASE("tensors that were made of each process's own rows are told apart") {
  in_session([](const DeviceMapping& rows) {
    const Tensor a = data::from_local_rows(ones({2}), rows);
    const Tensor b = data::from_local_rows(zeros({2}), rows);
    CHECK_ERROR(DeviceError, sum(world_rank() == 0 ? a : b), "not with the same tensor");
  });
}

TEST_CASE_TEMPLATE("a rate that one process alone sets is found at the next loss", Optimizer,
                   optim::SGD, optim::AdamW) {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({8}, {.on = rows}), w = leaf(ones({1}, {.on = rows.mesh()}));
    Optimizer optimizer({w}, {.lr = 0.1});
    if (world_rank() == 0) optimizer.set_lr(0.05);
    sum(x * w).backward();
    optimizer.step();
    CHECK_ERROR(DeviceError, sum(x * w), "not with the same tensor");
  });
}

TEST_CASE("an error names both calls and their processes") {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({8}, {.on = rows});
    CHECK_ERROR(DeviceError, world_rank() == 1 ? x.to(cpu()) : sum(x), "process 0 is in all_reduce",
                "for sum", "process 1 is in all_gather", "[8]");
  });
  in_session([](const DeviceMapping& rows) {
    const ScratchFolder folder;
    const Tensor x = ones({8}, {.on = rows});
    const auto step = [&] {
      if (world_rank() == 0) save_safetensors(folder / "weights", {{"x", x}});
      return sum(x);
    };
    CHECK_ERROR(DeviceError, step(), "for save_safetensors", "Call a save in all");
  });
}

TEST_CASE("the others hear of a bad label before its process makes another call") {
  in_session([](const DeviceMapping& rows) {
    std::vector<int64_t> labels(world_size());
    labels[1] = 7;
    const Tensor logits = zeros({world_size(), 2}, {.on = rows}), bad = integers(labels).to(rows);
    if (world_rank() == 1) {
      CHECK_ERROR(IndexError, cross_entropy(logits, bad), "7");
    } else {
      CHECK_ERROR(DeviceError, cross_entropy(logits, bad), "process 1 is in a call that failed",
                  "7", "all_reduce");
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK_ERROR(DeviceError, sum(logits), "a call that failed");
  });
}

TEST_CASE("an error in one process of a submesh does not hang a move to the whole mesh") {
  if (world_size() != 4) return;
  const mpi::Session session;
  const DeviceMesh mesh = session.cpu_mesh({{"pp", 2}, {"dp", 2}});
  const Tensor x = ones({2, 4}, {.on = split_on(submesh(mesh, "pp", 0), 0)});
  set_memory_limit(cpu(), world_rank() == 0 ? std::optional<int64_t>(0) : std::nullopt);
  if (world_rank() == 0) CHECK_ERROR(OutOfMemory, x * 2, "mul");
  set_memory_limit(cpu(), std::nullopt);
  CHECK_THROWS_AS(static_cast<void>(x.to(mesh)), DeviceError);
}

TEST_CASE("a gradient that one process alone has added is noticed, even a constant one") {
  in_session([](const DeviceMapping& rows) {
    const Tensor w = leaf(ones({2}, {.on = rows.mesh()}));
    sum(w * 2).backward();
    const Tensor loss = sum(w * 3);
    if (world_rank() == 1) loss.backward();
    CHECK_ERROR(DeviceError, sum(ones({world_size(), 2}, {.on = rows}) * w.grad()),
                "not with the same tensor");
  });
}

TEST_CASE("processes go on after an error that all have had, and after work that one does alone") {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({world_size(), 2}, {.on = rows});
    CHECK_THROWS_AS(static_cast<void>(cross_entropy(x, (arange(world_size()) + 5).to(rows))),
                    IndexError);
    const Tensor total = sum(x);
    if (world_rank() == 0) CHECK_VALUES(total * 2, {4.0 * world_size()});
    if (world_rank() == 1) CHECK_VALUES((x + 1).local(1), {2, 2});
    CHECK_VALUES(sum(x * total), {4.0 * world_size() * world_size()});
  });
}

TEST_CASE("host data that differs by process is refused, however it comes") {
  in_session([](const DeviceMapping& rows) {
    const DeviceMesh mesh = rows.mesh();
    const float own = world_rank() == 1 ? 1 : 0;
    const Tensor mine = floats({1, 2, 3, own}), x = ones({4}, {.on = rows});
    CHECK_ERROR(ValueError, mine.to(rows), "different data", "process 1", "from_local_rows");
    CHECK_ERROR(ValueError, mine.to(mesh), "different data");
    CHECK_ERROR(ValueError, mine(Slice{1, 4, 2}).to(mesh), "different data");
    CHECK_ERROR(ValueError, mine.to(split_on(line(2), 0)).to(mesh), "different data");
    CHECK_ERROR(ValueError, tensor({own}, {1}, {.on = mesh}), "different data");
    CHECK_ERROR(ValueError, x * mine, "different data");
    CHECK_ERROR(ValueError, x.copy_(mine), "different data");
    CHECK_ERROR(ValueError, from_locals({DType::float32, {4}, mesh}, {mine}), "replicated along");
    CHECK_ERROR(ValueError, data::Loader({mine}, {.on = rows}), "different data");
    CHECK_VALUES(sum(x * mine(0)), {4});
  });
}

TEST_CASE("seeds that differ by process are refused") {
  in_session([](const DeviceMapping& rows) {
    manual_seed(42 + world_rank());
    nn::Linear model(4, 1);
    CHECK_ERROR(ValueError, nn::shard(model, rows.mesh()), "manual_seed");
    CHECK_ERROR(ValueError, randn({8}, {.on = rows}), "different random numbers", "seed 4");
    const Tensor x = ones({8, 2, 2}, {.on = rows});
    CHECK_ERROR(ValueError, dropout(x, 0.5), "different random numbers");
    CHECK_ERROR(ValueError, scaled_dot_product_attention(x, x, x, {.dropout = 0.5}),
                "different random numbers");
    data::Loader loader({arange(8)}, {.batch_size = 4, .shuffle = true, .on = rows});
    CHECK_ERROR(ValueError, loader.begin(), "different batches", "seed 4");

    manual_seed(42);
    if (world_rank() == 0) static_cast<void>(rand({1}));
    CHECK_ERROR(ValueError, rand({8}, {.on = rows}), "after 0 draws", "after 1 draws");
  });
}

TEST_CASE("an error in one process of a stage ends every stage, and leaves no gradient") {
  manual_seed(1);  // An earlier case has left each process with a generator of its own.
  for (const int stage : {0, 1}) {
    const mpi::Session session;
    const DeviceMesh mesh = session.cpu_mesh({{"pp", 2}, {"dp", session.size()}});
    StagedModel model;
    model.place(stage_meshes(mesh), true);
    std::vector<Stage> stages = model.stages();
    // In the first stage's second call, the last is waiting for the tied table.
    stages[stage].forward = [&, forward = stages[stage].forward, calls = 0](
                                const Tensors& previous, const Tensors& batch) mutable {
      if (calls++ == 1 && session.rank() == stage * (session.size() - 1)) throw IoError("a mishap");
      return forward(previous, batch);
    };
    CHECK_ERROR(Error, pipeline_backward(stages, staged_batch(6), 3), "a mishap");
    for (const Tensor& parameter : model.parameters()) CHECK_FALSE(parameter.grad().defined());
  }
}

// MPI is started here, so that it outlasts the sessions.
int main(int argc, char** argv) {
  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
  doctest::Context context(argc, argv);
  context.setOption("minimal", world_rank() > 0);
  const int status = context.run();
  MPI_Finalize();
  return status;
}
