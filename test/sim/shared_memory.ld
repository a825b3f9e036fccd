/* Gathers the __shared__ arrays, which shim.hpp tags, so that the scheduler can fill them before each block. */
SECTIONS {
  .sim_shared (NOLOAD) : ALIGN(64) {
    sim_shared_start = .;
    *(.bss.*sim_shared*)
    . = ALIGN(64);
    sim_shared_end = .;
  }
}
INSERT BEFORE .bss;
