import json

import pytest
from support import paceline

from paceline.records.errors import InputError
from paceline.spec.load import load_resolved, load_spec
from paceline.spec.matrix import lease_groups, sharing_groups, spec_to_lease


@pytest.fixture
def load(tmp_path):
    def specs(text, *assignments):
        (tmp_path / "spec.yaml").write_text(text)
        loaded = load_spec(tmp_path / "spec.yaml", assignments)
        return [each.spec for each in loaded.suite or (loaded,)]

    return specs


@pytest.mark.parametrize(
    "matrix",
    [
        "{candidate.env.MODE: [1.10, off], cluster.nodes: [1, 2]}",
        "{candidate: {env: {MODE: [1.10, off]}}, cluster: {nodes: [1, 2]}}",
    ],
)
def test_every_combination_is_a_point_and_variables_stay_as_typed(load, matrix):
    specs = load(f"workload: llama-nano\ncandidate: {{env: {{KEPT: a}}}}\nmatrix: {matrix}")
    wanted = [("1.10", 1), ("1.10", 2), ("off", 1), ("off", 2)]
    assert [(spec.candidate.env["MODE"], spec.cluster.nodes) for spec in specs] == wanted
    assert [tuple(spec.point.values.values()) for spec in specs] == wanted
    assert all(spec.candidate.env["KEPT"] == "a" and spec.point.total == 4 for spec in specs)
    assert load_resolved(specs[1].model_dump(mode="json")).spec.point == specs[1].point


def test_a_mapping_is_laid_over_the_spec_and_the_candidate_inherits_the_baselines_axis(load):
    text = """
workload: {extends: llama-nano, options: {steps: 12}}
candidate: {env: {A: a}}
matrix: {candidate: [{env: {B: b}}], baseline.env.C: [c], workload: [llama-tiny]}
"""
    [spec] = load(text)
    assert spec.candidate.env == {"A": "a", "B": "b", "C": "c"}
    assert (spec.workload.name, spec.workload.options["steps"]) == ("llama-tiny", 12)


def test_a_suites_workloads_are_one_more_axis(load):
    specs = load("workload: [llama-nano, llama-tiny]\nmatrix: {cluster.nodes: [1, 2]}")
    assert [spec.point.values for spec in specs][1:3] == [
        {"workload": "llama-nano", "cluster.nodes": 2},
        {"workload": "llama-tiny", "cluster.nodes": 1},
    ]


def test_set_adds_an_axis_pins_one_or_drops_the_matrix(load):
    text = "workload: llama-nano\nmatrix: {cluster.nodes: [1, 2, 4]}"
    assert len(load(text, "matrix.candidate.env.X=[1, 2]")) == 6
    assert len(load(text, "matrix.cluster.nodes=[1, 2]")) == 2
    [pinned] = load(text, "cluster.nodes=3")
    assert (pinned.cluster.nodes, pinned.point) == (3, None)
    assert load(text, "matrix=null")[0].point is None
    assert len(load(text, "cluster={nodes: 3}")) == 1
    assert len(load("workload: llama-nano\nmatrix: {cluster: {nodes: [1, 2]}}", "matrix.cluster.nodes=[4]")) == 1
    with pytest.raises(InputError, match=r"would overrule --set candidate\.env\.X"):
        load("workload: llama-nano\nmatrix: {candidate: [{env: {X: a}}]}", "candidate.env.X=z")


def test_an_axis_of_sections_keeps_what_the_spec_gives(load):
    axes = "{workload: [{options: {steps: 10}}], gate: [null]}"
    [spec] = load(f"workload: llama-nano\ngate: {{budget: 5m}}\nmatrix: {axes}")
    assert (spec.workload.name, spec.workload.options["steps"], spec.gate.budget) == ("llama-nano", 10, 300)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ("{candidate.evn.X: [1]}", r"spec.yaml:2: candidate.evn: unknown key. Did you mean 'env'"),
        ("{processes: [1]}", "processes: unknown key. It belongs under 'cluster'"),
        ("{point.total: [1]}", "point: unknown key"),
        ("{cluster.nodes: []}", "spec.yaml:2: matrix.cluster.nodes: this axis is empty"),
        ("{cluster.nodes: }", "this axis is empty"),
        ("{cluster.nodes: 2}", "an axis is a list"),
        ("{cluster.nodes: [1, many]}", "spec.yaml:2: cluster.nodes: .*'many'"),
        ("{cluster.nodes: [1], cluster: {nodes: [2]}}", "given twice"),
        ("{cluster..nodes: [1]}", "no key of a spec"),
        ("{gate.budget: [1m, 2m]}", "the budget is that of the whole matrix"),
        ("{gate: [{budget: 1m}]}", "the budget is that of the whole matrix"),
        ("{history.x.y: [1], history: [false]}", "history is not a mapping"),
        ("{candidate.env.HF_TOKEN: [hf_abcdefghijklmnopqrstuvwxyz]}", "looks like a secret"),
        ("{candidate.env: [{HF_TOKEN: hf_abcdefghijklmnopqrstuvwxyz}], candidate.env.HF_TOKEN: [null]}", "a secret"),
        ("[1, 2]", "this needs keys and their values"),
        (json.dumps({f"candidate.env.V{axis}": list(range(10)) for axis in range(30)}), "may have 1,000"),
    ],
)
def test_bad_matrices_are_refused(load, matrix, message):
    with pytest.raises(InputError, match=message):
        load(f"workload: llama-nano\nmatrix: {matrix}")


def test_points_share_a_lease_unless_they_ask_for_other_nodes(load):
    axes = "{cluster.partition: [a, b], cluster.nodes: [2, 4, 1], cluster.gpus: [4, 8]}"
    specs = load(f"workload: llama-nano\ncluster: {{kind: slurm}}\nmatrix: {axes}")
    assert lease_groups(specs) == [list(range(6)), list(range(6, 12))]
    cluster = spec_to_lease(specs[6:]).cluster
    assert (cluster.partition, cluster.nodes, cluster.gpus) == ("b", 4, 8)


def test_only_points_with_the_same_baseline_share_it(load):
    axes = "{baseline.env.A: [1, 2], candidate.env.B: [1, 2]}"
    assert sharing_groups(load(f"workload: llama-nano\nmatrix: {axes}")) == [[0, 1], [2, 3]]
    watched = f"workload: {{command: [python, x.py], hook: auto}}\nmatrix: {axes}"
    assert sharing_groups(load(watched)) == [[0], [1], [2], [3]]


def test_a_dry_run_lists_the_points_and_other_commands_refuse_them(tmp_path):
    (tmp_path / "spec.yaml").write_text("workload: llama-nano\nmatrix: {candidate.env.P: [LL, Simple]}")
    done = paceline("gate", "spec.yaml", "--dry-run", cwd=tmp_path)
    assert "2 points in 1 lease" in done.stdout and "   2  candidate.env.P=Simple" in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["spec.yaml"]
    refused = paceline("tune", "spec.yaml", cwd=tmp_path)
    assert refused.returncode == 2 and "--set matrix=null" in refused.stderr
