#include "temper/parallel/world.hpp"

namespace temper::world {

void join(const Config& /*config*/) {}

int rank() { return 0; }
int size() { return 1; }
int local_rank() { return 0; }
int local_size() { return 1; }

void barrier(std::string_view /*what*/) {}
void broadcast(std::span<std::byte> /*bytes*/, std::string_view /*what*/) {}
std::vector<Bytes> exchange(std::vector<Bytes> to, std::string_view /*what*/) { return to; }
void first_one_then_all(const std::function<void()>& work, std::string_view /*what*/) { work(); }

}  // namespace temper::world
