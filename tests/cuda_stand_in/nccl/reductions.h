// The arithmetic of collectives.
#pragma once

#include <array>
#include <optional>

#include "nccl/communicator.h"

namespace stand_in {

size_t size_of(ncclDataType_t type);

// What a rank multiplies its input by in a PREMUL_SUM.
struct Factor {
  const void* on_device = nullptr;  // read when the call runs
  std::array<char, 8> immediate{};  // otherwise, the value when the operation was made
};

class Reduction {
 public:
  // Keeps all that it needs, as torch destroys a PREMUL_SUM operation before the call runs.
  Reduction(ncclDataType_t type, ncclRedOp_t operation);

  // Prepares this rank's contribution, before its peers see it.
  void premultiply(void* contribution, size_t count) const;
  // Reduces `count` elements of every rank's contribution, from element `first` on.
  void combine(const Communicator& comm, size_t first, size_t count, void* output) const;

 private:
  ncclDataType_t type_;
  ncclRedOp_t operation_;
  std::optional<Factor> factor_;
};

}  // namespace stand_in
