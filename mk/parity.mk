# make parity               every comparison with transformers and PEFT
# make parity ONLY=tiny     the checks with that text in their names
# make parity PYTHON=...    with a Python of your own that has them

.PHONY: parity
parity: train $(if $(HAVE_CUDA),train-sim)
	@scripts/parity $(ONLY)
