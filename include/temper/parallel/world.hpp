#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "temper/config/config.hpp"

// The processes that a launcher started, and what their hosts say to each other.
// Until join(), and without a launcher, the world is this process alone and MPI is never loaded.
// Every rank must make the same calls in the same order. `what` says what is being waited for, if a wait fails.
namespace temper::world {

using Bytes = std::vector<std::byte>;

// Under mpirun or srun: starts MPI and the watchdog, silences all ranks but 0, and refuses ranks whose configs differ.
void join(const Config& config);

int rank();
int size();
int local_rank();  // among the ranks on this machine
int local_size();

void barrier(std::string_view what);

// Afterwards every rank has rank 0's bytes.
void broadcast(std::span<std::byte> bytes, std::string_view what);

// Sends to[r] to rank r, and returns what each rank sent here. Any of them may be empty.
std::vector<Bytes> exchange(std::vector<Bytes> to, std::string_view what);

// Runs `work` on rank 0, then on the first rank of each other machine, then on the rest: so a download happens once
// for each cache. `work` must not call these functions.
void first_one_then_all(const std::function<void()>& work, std::string_view what);

}  // namespace temper::world
