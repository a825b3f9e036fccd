# make lint         every check below
# make lint-core    formatting and clang-tidy for one folder: a module, or test-unit, test-e2e, ...
# make format       rewrites the C++ and Python sources in the house format

LINT := $(BUILD)/lint
CXX_FILES := $(sort $(shell find include src kernels test -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh'))
PYTHON_FILES := $(sort $(shell find scripts test -name '*.py'))
SHELL_FILES = $(shell grep -rlIE '^#!.*\b(ba)?sh$$' scripts .ci)

# clang-tidy spends its time in library headers, so it reads each folder's sources as one translation unit.
TIDY_FOLDERS := $(sort $(patsubst %/,%,$(dir $(filter %.cpp %.cu,$(CXX_FILES)))))
tidy_name = $(subst /,-,$(patsubst src/%,%,$(patsubst kernels/%,%,$1)))
TIDY_FLAGS = -std=c++20 $(INCLUDES) $(CPPFLAGS) -fopenmp -Wall -Wextra -Wno-missing-field-initializers

# $1 is the folder, $2 its name.
define tidy_rules
TIDY_SOURCES_$2 ?= $(sort $(wildcard $1/*.cpp $1/*.cu))
$(LINT)/$2.cpp: SOURCES_OF_UNIT = $$(TIDY_SOURCES_$2)
.PHONY: lint-$2
lint: $(LINT)/$2.ok
lint-$2: $(LINT)/$2.ok
	@clang-format --dry-run --Werror $(filter $1/% include/temper/$2/%,$(CXX_FILES))
endef
$(foreach folder,$(TIDY_FOLDERS),$(eval $(call tidy_rules,$(folder),$(call tidy_name,$(folder)))))

# Rewritten only when the list of sources changes.
.PRECIOUS: $(LINT)/%.cpp
$(LINT)/%.cpp: lint-always
	@mkdir -p $(@D)
	@printf '#include "%s"\n' $(SOURCES_OF_UNIT) > $@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(LINT)/%.ok: $(LINT)/%.cpp .clang-tidy mk/lint.mk
	@echo "  TIDY  $*"
	@clang-tidy --quiet --config-file=.clang-tidy $< -- $(TIDY_FLAGS) -fno-caret-diagnostics \
	  -Wp,-MMD,$(@:.ok=.d) -Wp,-MT,$@ -Wp,-MP
	@touch $@

PYTHON_TOOLS := $(LINT)/venv/bin
$(LINT)/venv/installed: scripts/requirements-lint.txt
	@echo "  PIP   $<"
	@python3 -m venv --clear $(@D)
	@$(PYTHON_TOOLS)/pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

.PHONY: lint lint-always lint-format lint-layers lint-shell lint-python format
lint: lint-format lint-layers lint-shell lint-python

lint-format:
	@clang-format --dry-run --Werror $(CXX_FILES)

lint-layers:
	@scripts/check-layers

lint-shell:
	@shellcheck $(SHELL_FILES)

lint-python: $(LINT)/venv/installed
	@$(PYTHON_TOOLS)/ruff check --quiet .
	@$(PYTHON_TOOLS)/ruff format --quiet --diff .
	@$(if $(filter scripts/%,$(PYTHON_FILES)),$(PYTHON_TOOLS)/mypy $(filter scripts/%,$(PYTHON_FILES)))

format: $(LINT)/venv/installed
	@clang-format -i $(CXX_FILES)
	@$(PYTHON_TOOLS)/ruff format --quiet .
