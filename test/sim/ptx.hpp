#pragma once

#include <cstdint>

// The simulator's side of kernels/cuda/ptx.cuh.
namespace temper::sim {

// How many rows ldmatrix has so far read from the banks of another row of the same matrix.
int64_t bank_conflicts();

// A planted fault: while it is on, mma takes the registers of its left operand in another order.
void misplace_fragments(bool on);

// For the scheduler, when the running thread returns.
void expect_no_copies_in_flight();

}  // namespace temper::sim
