// How the stand-in waits, and how it gives up.
#pragma once

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

namespace stand_in {

// Ends the process at a limit of the model. An error code could pass for a failure of the job under test.
[[noreturn]] inline void give_up(const std::string& reason) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", reason.c_str());
  std::abort();
}

inline void nap() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

// Waits with little CPU, for what a GPU or a socket would wait for.
template <class Condition>
void sleep_until(Condition is_met) {
  while (!is_met()) nap();
}

// Waits as CUDA does on the host, where a thread that hangs looks busy. CUDA takes a whole core for that.
// This takes about a third, so that four ranks fit on two cores.
template <class Condition>
void spin_until(Condition is_met) {
  using Clock = std::chrono::steady_clock;
  while (!is_met()) {
    const auto time_to_nap = Clock::now() + std::chrono::microseconds(100);
    while (Clock::now() < time_to_nap) {
      if (is_met()) return;
    }
    nap();
  }
}

// For state that the streams' threads may still use while the process exits.
template <class T>
T& never_destroyed() {
  return *new T();
}

}  // namespace stand_in
