// Reducing in the order of the ranks, so that every rank gets the same bits.
#include "nccl/reductions.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace stand_in {
namespace {

// The PREMUL_SUM operations that exist, by the numbers that they were given.
std::mutex factors_mutex;
auto& factors = never_destroyed<std::map<int, Factor>>();

// Calls `function` with a value of the type in memory, and one of the type to compute in.
template <class Function>
void with_types(ncclDataType_t type, Function function) {
  switch (type) {
    case ncclInt8: return function(int8_t{}, int8_t{});
    case ncclUint8: return function(uint8_t{}, uint8_t{});
    case ncclInt32: return function(int32_t{}, int32_t{});
    case ncclUint32: return function(uint32_t{}, uint32_t{});
    case ncclInt64: return function(int64_t{}, int64_t{});
    case ncclUint64: return function(uint64_t{}, uint64_t{});
    case ncclFloat8e4m3: return function(__nv_fp8_e4m3{}, float{});
    case ncclFloat8e5m2: return function(__nv_fp8_e5m2{}, float{});
    case ncclFloat16: return function(__half{}, float{});
    case ncclBfloat16: return function(__nv_bfloat16{}, float{});
    case ncclFloat32: return function(float{}, float{});
    case ncclFloat64: return function(double{}, double{});
    default: give_up("NCCL's data type " + std::to_string(type) + " is not modelled");
  }
}

template <class Number>
Number apply(ncclRedOp_t operation, Number left, Number right) {
  switch (operation) {
    case ncclProd: return left * right;
    case ncclMax: return std::max(left, right);
    case ncclMin: return std::min(left, right);
    default: return left + right;
  }
}

}  // namespace

size_t size_of(ncclDataType_t type) {
  size_t bytes = 0;
  with_types(type, [&](auto stored, auto) { bytes = sizeof stored; });
  return bytes;
}

Reduction::Reduction(ncclDataType_t type, ncclRedOp_t operation) : type_(type), operation_(operation) {
  if (operation < ncclNumOps) return;
  std::lock_guard lock(factors_mutex);
  factor_ = factors.at(operation);
  operation_ = ncclSum;
}

void Reduction::premultiply(void* contribution, size_t count) const {
  if (!factor_) return;
  with_types(type_, [&](auto stored, auto computed) {
    using Stored = decltype(stored);
    using Computed = decltype(computed);
    Stored factor;
    const void* source = factor_->on_device ? factor_->on_device : factor_->immediate.data();
    std::memcpy(static_cast<void*>(&factor), source, sizeof factor);
    auto* values = static_cast<Stored*>(contribution);
    for (size_t index = 0; index < count; index++) {
      values[index] = Stored(Computed(values[index]) * Computed(factor));
    }
  });
}

void Reduction::combine(const Communicator& comm, size_t first, size_t count, void* output) const {
  with_types(type_, [&](auto stored, auto computed) {
    using Stored = decltype(stored);
    using Computed = decltype(computed);
    for (size_t index = 0; index < count; index++) {
      const auto value_of = [&](int rank) {
        return Computed(reinterpret_cast<const Stored*>(comm.member(rank).contribution)[first + index]);
      };
      Computed result = value_of(0);
      for (int rank = 1; rank < comm.size; rank++) result = apply(operation_, result, value_of(rank));
      if (operation_ == ncclAvg) result /= comm.size;
      static_cast<Stored*>(output)[index] = Stored(result);
    }
  });
}

}  // namespace stand_in

using namespace stand_in;

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* operation, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t) {
  Factor factor;
  if (residence == ncclScalarDevice) {
    factor.on_device = scalar;
  } else {
    std::memcpy(factor.immediate.data(), scalar, size_of(type));
  }
  std::lock_guard lock(factors_mutex);
  int number = ncclNumOps;
  while (factors.count(number)) number++;
  factors[number] = factor;
  *operation = static_cast<ncclRedOp_t>(number);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t operation, ncclComm_t) {
  std::lock_guard lock(factors_mutex);
  return factors.erase(operation) ? ncclSuccess : ncclInvalidArgument;
}
