// A compiled call fails after its function has gone on, and perhaps elsewhere in each process.
#include "tests/mpi/own_session.h"
#include "tests/ops/training_support.h"

using namespace testing;

TEST_CASE("the others hear of a kernel that fails at the end of a compiled call") {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({world_size(), 2}, {.on = rows});
    const Compiled twice = compile([](const Tensors& in) { return Tensors{in[0] * 2}; });
    if (world_rank() == 1) {
      set_memory_limit(cpu(), 0);
      CHECK_ERROR(OutOfMemory, twice({x}), "mul: ");
      set_memory_limit(cpu(), std::nullopt);
    } else {
      CHECK_ERROR(DeviceError, sum(twice({x})[0]), "process 1 is in a call that failed", "mul");
    }
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK_ERROR(DeviceError, sum(x), "a call that failed");
  });
}

TEST_CASE("one process may read inside a compiled call while the others go on") {
  in_session([](const DeviceMapping& rows) {
    const Tensors results = compile([](const Tensors& in) {
      const Tensor total = sum(in[0] * 2);
      const Tensor next = total + 1;
      if (world_rank() == 0) CHECK(next.item<int>() == 4 * world_size() + 1);
      MPI_Barrier(MPI_COMM_WORLD);
      return Tensors{sum(in[0] * next)};
    })({ones({world_size(), 2}, {.on = rows})});
    CHECK_VALUES(results[0], {2.0 * world_size() * (4 * world_size() + 1)});
  });
}

TEST_CASE("processes go on after a compiled call has failed in all only if the same writes ran") {
  for (const bool alike : {true, false}) {
    in_session([&](const DeviceMapping& rows) {
      const Tensor small = ones({world_size(), 1000}, {.on = rows});
      const Tensor large = ones({world_size(), 100000}, {.on = rows});
      const Tensor count = zeros({}, {.on = rows.mesh()}), later = zeros({1}, {.on = rows});
      const Compiled step = compile([&](const Tensors& /*in*/) {
        const Tensor first = cumsum(small, 1);
        count += 1;
        const Tensor second = cumsum(large, 1);
        later += 1;  // Most of its shards are empty.
        return Tensors{first, second};
      });
      {
        const MemoryLimit limit(cpu(), alike || world_rank() == 0 ? 10000 : 100);
        CHECK_ERROR(OutOfMemory, step(), "cumsum: ");
      }
      if (alike) {
        CHECK_VALUES(sum(small * count), {1000.0 * world_size()});
      } else {
        CHECK_ERROR(DeviceError, sum(small * count), "a call that failed");
      }
    });
  }
}

TEST_CASE("writes that are left undone differ if they were in different runs of the queue") {
  in_session([](const DeviceMapping& rows) {
    const Tensor small = ones({world_size(), 1000}, {.on = rows});
    const Tensor large = ones({world_size(), 100000}, {.on = rows});
    const Tensor a = zeros({}, {.on = rows.mesh()}), b = zeros_like(a);
    const Compiled step = compile([&](const Tensors& /*in*/) {
      const Tensor first = cumsum(small, 1);
      static_cast<void>((a += 1).item<float>());
      const Tensor second = cumsum(large, 1);
      b += 1;
      return Tensors{first, second};
    });
    {
      const MemoryLimit limit(cpu(), world_rank() == 0 ? 100 : 10000);
      CHECK_ERROR(OutOfMemory, step(), "cumsum: ");
    }
    CHECK_ERROR(DeviceError, sum(small * a), "a call that failed");
  });
}

TEST_CASE("the other stages hear of a compiled move that fails in one") {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({1000}, {.on = rows.mesh()});
    const Compiled step =
        compile([&](const Tensors& /*in*/) { return Tensors{x.to(submesh(rows.mesh(), "x", 1))}; });
    if (world_rank() == 1) {
      const MemoryLimit limit(cpu(), 0);
      CHECK_ERROR(OutOfMemory, step(), "to: ");
    } else {
      step();
    }
    CHECK_ERROR(DeviceError, sum(x.to(rows)), "process 1 is in a call that failed");
  });
}

TEST_CASE("a failed kernel is reported on its own mesh, whichever the function used last") {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({world_size(), 1000}, {.on = rows}), total = zeros_like(x);
    const Tensor elsewhere = ones({4}, {.on = submesh(rows.mesh(), "x", 0)});
    const Compiled step = compile([&](const Tensors& /*in*/) {
      total += softmax(x, 1);
      return Tensors{elsewhere * 2};
    });
    if (world_rank() == 1) {
      const MemoryLimit limit(cpu(), 0);
      CHECK_ERROR(OutOfMemory, step(), "softmax: ");
    } else {
      step();
    }
    CHECK_ERROR(DeviceError, sum(total), "process 1 is in a call that failed", "softmax");
  });
}

TEST_CASE("processes go on after one error in all, though one met it by reading") {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({1000}, {.on = rows.mesh()});
    const Compiled step = compile([&](const Tensors& /*in*/) {
      const Tensor last = cumsum(x, 0)(-1);
      if (world_rank() == 0) static_cast<void>(last.item<float>());
      return Tensors{last * 2};
    });
    {
      const MemoryLimit limit(cpu(), 0);
      CHECK_ERROR(OutOfMemory, step(), "cumsum: ");
    }
    CHECK_VALUES(sum(x.to(rows)), {1000});
  });
}

TEST_CASE("a process's own work may fail in a compiled call, and concern no other") {
  in_session([](const DeviceMapping& rows) {
    const Tensor x = ones({world_size(), 2}, {.on = rows});
    const Compiled step = compile([&](const Tensors& /*in*/) {
      const Tensor twice = x * 2;
      if (world_rank() == 0) {
        CHECK_ERROR(OutOfMemory, cumsum(ones({int64_t{1} << 20}), 0)(-1).item<float>(), "ones: ");
      }
      return Tensors{twice};
    });
    const MemoryLimit limit(cpu(), 100000);
    CHECK_VALUES(sum(step()[0]), {4.0 * world_size()});
  });
}
