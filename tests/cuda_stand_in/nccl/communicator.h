// One rank's end of a communicator.
#pragma once

#include <nccl.h>

#include "cuda/streams.h"
#include "nccl/shared_memory.h"
#include "support.h"

// What a ncclComm_t points to. It is never freed, as a stream or a graph may still hold one of its tasks.
struct ncclComm {
  ncclComm(int rank, int size) : rank(rank), size(size) {}

  stand_in::Member& member(int of_rank) const { return shared->members[of_rank]; }
  stand_in::Member& self() const { return member(rank); }
  bool has_rank(int other) const { return 0 <= other && other < size; }

  // Puts a call on a stream. Calls on one communicator run in the order of their launch, whatever their streams.
  void launch(cudaStream_t stream, stand_in::Task call);
  bool is_idle() const { return calls_ended_ == calls_launched_; }

  // There is no timeout, and a peer's death goes unnoticed. Only an abort ends the wait, which then returns false.
  template <class Condition>
  bool wait_until(Condition is_met) const {
    stand_in::sleep_until([&] { return is_aborted || is_met(); });
    return !is_aborted;
  }

  template <class Condition>
  bool wait_for_every_member(Condition is_met) const {
    return wait_until([&] {
      for (int other = 0; other < size; other++) {
        if (!is_met(member(other))) return false;
      }
      return true;
    });
  }

  const int rank, size;
  stand_in::SharedMemory* shared = nullptr;
  std::atomic<bool> is_aborted{false};
  std::atomic<ncclResult_t> state{ncclSuccess};  // of a non-blocking start

 private:
  std::atomic<long> calls_launched_{0}, calls_ended_{0};
};

namespace stand_in {

using Communicator = ncclComm;

}  // namespace stand_in
