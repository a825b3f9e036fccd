# make dist   dist/temper-<arch>.tar.gz, for a host with no network and no compiler

.PHONY: dist
dist: train $(BUILD)/temper-test $(BUILD)/temper-bench
	@$(if $(HAVE_CUDA),,echo "This tarball cannot use a GPU: $(WHY_NO_CUDA).")
	@scripts/make-dist dist/temper-$(shell uname -m).tar.gz $(BUILD) $^
