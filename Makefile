PYTHON ?= python3
RECIPE ?= $(if $(DATA),classify,digits)
RUNS ?= 3
BIN := .venv/bin
INSTALLED := .venv/.installed
NEEDS_MORE := shared_data or pretrained or packaging or slow or faults or kfp_local or tools or browser
SIDE_BY_SIDE := -n auto --maxprocesses 4 --dist loadfile

.PHONY: install run test test-marked test-long test-cluster test-kubeflow test-image test-gpu lint specs bench bench-data bench-loop on-gpu lock

install: $(INSTALLED)

$(INSTALLED): requirements.lock pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kfvision needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-deps -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e .
	@touch $@

# The shell reads DATA from the environment, so spaces and quotes in a path stay text.
run: export KFVISION_DATA = $(value DATA)
run: install
	$(BIN)/kfvision run "$(RECIPE)" $(if $(DATA),--data "$$KFVISION_DATA") $(ARGS)

test: install
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "not ($(NEEDS_MORE) or cluster or kubeflow or long or gpu)" $(ARGS)

test-marked: install
	$(BIN)/pytest $(SIDE_BY_SIDE) -m "($(NEEDS_MORE)) and not (gpu or long or kubeflow)" $(ARGS)

test-long: install
	tests/cluster/install.sh
	$(BIN)/pytest -n 2 -m "long and not cluster" $(ARGS)

# As root. SLOW=1 adds the cases that CI has no time for.
test-cluster: install
	tests/cluster/install.sh
	tests/cluster/on_node.sh pytest tests/cluster -m "cluster$(if $(SLOW),, and not long)" $(ARGS)

# See docs/cluster.md. The last file changes the release, so it runs alone.
test-kubeflow: install
	$(BIN)/pytest --kubeflow tests/kubeflow -n $(RUNS) --dist worksteal --ignore tests/kubeflow/test_chart_life.py $(ARGS)
	$(BIN)/pytest --kubeflow tests/kubeflow/test_chart_life.py

test-image:
	tests/image/build_and_run.sh

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	RUFF=$(BIN)/ruff .ci/private-names components pipelines
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

specs: install
	$(BIN)/python -m kfvision_pipelines.specs .
	$(BIN)/python docs/recipe_keys.py > docs/recipe-keys.md

bench: install
	$(BIN)/python benchmarks/against_a_probe.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/stored_features.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/time_budget.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/multilabel.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/time_to_accuracy.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/batch_prediction.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/serving.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/serving_memory.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/loader.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/stored_size.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/on_paper.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/checkpoint.py
	$(BIN)/python benchmarks/gate.py
	$(BIN)/python benchmarks/coco.py

bench-data: install
	tests/cluster/install.sh
	test -d .peers || micromamba create --yes --quiet --prefix ./.peers --override-channels -c conda-forge rclone
	test -d .peers/python || $(BIN)/pip install --quiet --no-deps --target .peers/python webdataset==1.0.2 braceexpand
	PYTHONPATH=.peers/python $(BIN)/python benchmarks/cold_epoch.py $(if $(DATA),"$(DATA)")
	$(BIN)/python benchmarks/sync.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/find_layout.py

# Thresholds, drift, wrong labels and what to label. They share the features in one workspace.
bench-loop: export BENCH_WORKSPACE = $(CURDIR)/.bench/workspace
bench-loop: install
	test -d .bench/python || $(BIN)/pip install --quiet --no-deps --target .bench/python cleanlab==2.9.0 termcolor
	$(BIN)/python benchmarks/thresholds.py
	$(BIN)/python benchmarks/drift.py
	$(BIN)/python benchmarks/suggest.py
	PYTHONPATH=.bench/python $(BIN)/python benchmarks/review.py
	$(BIN)/python benchmarks/review_boxes.py

# The GPU tests, each task from files to scores, and ResNet-50's speed. ARGS=--rehearse tries it on the CPU.
on-gpu: install
	$(BIN)/python benchmarks/on_gpu.py $(if $(DATA),"$(DATA)") $(ARGS)

# Needs uv, which resolves for every platform at once. Pins stay as they are unless ARGS=--upgrade.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --quiet -o requirements.lock $(ARGS)
