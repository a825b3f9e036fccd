#include "temper/parallel/mesh.hpp"

namespace temper {

MeshShape mesh_shape(const Config& config, int ranks) {
  const auto tensor = static_cast<int>(config.parallel.tensor);
  const auto replicas = static_cast<int>(config.parallel.replicas);
  if (config.parallel.strategy == Strategy::ddp) return {ranks / tensor, 1, tensor};
  return {replicas, ranks / tensor / replicas, tensor};
}

Mesh dry_mesh(MeshShape shape, int rank) {
  const auto group = [](int place, int size) { return Communicator(place, size, Communicator::Library::dry, nullptr); };
  return {.replicas = group(rank / shape.tensor / shape.shards, shape.replicas),
          .shards = group(rank / shape.tensor % shape.shards, shape.shards),
          .tensor = group(rank % shape.tensor, shape.tensor),
          .all = group(rank, shape.ranks())};
}

Mesh connect_mesh(MeshShape shape, Backend& /*backend*/) { return dry_mesh(shape, 0); }

}  // namespace temper
