import pytest

from ratchet.kernel.errors import UsageError
from ratchet.runner.commands.harvest import harvest
from ratchet.runner.reporting.status import status
from tests.support.experiments import (
    JUDGE,
    Experiment,
    make_improving_model,
    make_models_config,
    make_program,
)
from tests.support.finished_run import finished_experiment_fixture, make_solution  # noqa: F401
from tests.support.model_server import ModelServer


def commit_on_main(experiment, files):
    experiment.run_git("switch", "main")
    experiment.commit_files(files)
    experiment.run_git("switch", "evolve/test")


def list_refs(experiment):
    return experiment.run_git("for-each-ref").splitlines()


def test_harvest_creates_review_branch_when_main_has_advanced(finished_experiment):
    commit_on_main(
        finished_experiment, {"solution.py": make_solution(body="x = x + 0"), "notes.txt": "Later.\n"}
    )
    before = list_refs(finished_experiment)
    result = finished_experiment.run_json("harvest")
    branch, final = result["branch"], result["final"]
    assert (branch, result["onto"], result["generations"]) == ("review/test-g9", "main", [1, 4, 9])
    assert [ref for ref in list_refs(finished_experiment) if branch not in ref] == before
    assert finished_experiment.run_git("branch", "--show-current") == "evolve/test"
    assert finished_experiment.run_git("rev-parse", f"{branch}^") == finished_experiment.run_git(
        "rev-parse", "main"
    )
    assert (
        finished_experiment.run_git("show", f"{branch}:solution.py")
        == make_solution(20, 5, "x = x + 0").strip()
    )
    assert final["harvested"]["mean"] == pytest.approx(0.75 * final["seed"]["mean"])
    assert 0 < final["gain"]["margin"] < final["gain"]["mean"]
    assert (final["cases"], final["earlier_uses"]) == (20, 0)
    message = finished_experiment.run_git("log", "-1", "--format=%B", branch)
    assert "Final score" in message
    assert message.count("Trial: mean gain") == 3
    assert "\x1b" not in message
    assert (status(finished_experiment.root).trials, status(finished_experiment.root).final_uses) == (4, 1)
    finished_experiment.assert_no_leaked_resources()

    for step in result["next_steps"]:
        finished_experiment.run_git(*step.split()[1:])
    assert finished_experiment.run_git("rev-parse", "seed-test-g9") == result["commit"]
    with pytest.raises(UsageError, match="main already has these changes"):
        harvest(finished_experiment.root, print)


def test_harvest_writes_patch_and_reports_case_reuse_for_one_generation(finished_experiment):
    (finished_experiment.root / ".ratchet/final-uses.jsonl").write_text("{}\n")
    before, patch = list_refs(finished_experiment), finished_experiment.root / "last.patch"
    text = finished_experiment.run_cli("harvest", "--generation", 4, "--patch", patch).stdout
    assert "used once before" in text
    assert (list_refs(finished_experiment), finished_experiment.run_git("status", "--porcelain")) == (
        before,
        "",
    )
    finished_experiment.run_git("switch", "main")
    finished_experiment.run_git("am", patch)
    assert (finished_experiment.root / "solution.py").read_text().startswith(make_solution(0, 5))


def test_harvest_leaves_final_cases_unused_when_request_is_rejected(finished_experiment):
    with pytest.raises(UsageError, match=r"Generation 2 promoted nothing\. These did: 1, 4, 9"):
        harvest(finished_experiment.root, print, generations=[2])
    with pytest.raises(UsageError, match=r"Generation 9 conflicts with main in solution\.py"):
        harvest(finished_experiment.root, print, generations=[9])
    with pytest.raises(UsageError, match="git tracks"):
        harvest(finished_experiment.root, print, patch=finished_experiment.root / "ratchet.yaml")
    commit_on_main(finished_experiment, {"solution.py": make_solution(body="import os")})
    assert "fails at policy" in finished_experiment.run_json("harvest", expect=1)["failure"]
    commit_on_main(finished_experiment, {"solution.py": make_solution(7)})
    assert (
        "conflicts with what has changed on main in solution.py"
        in finished_experiment.run_cli("harvest", expect=2).stderr
    )
    assert (len(list_refs(finished_experiment)), status(finished_experiment.root).final_uses) == (2, 0)


STRICT_JUDGE = JUDGE.replace("    return", "    assert candidate.guess(1) < 10, 'too high'\n    return")


@pytest.mark.parametrize("branch", ["evolve/test", "main"])
def test_harvest_fails_when_later_commit_fixes_judge(finished_experiment, branch):
    finished_experiment.run_git("switch", branch)
    finished_experiment.commit_files({"judge/judge.py": STRICT_JUDGE})
    finished_experiment.run_git("switch", "evolve/test")
    assert "too high" in finished_experiment.run_json("harvest", expect=1)["failure"]
    assert len(list_refs(finished_experiment)) == 2


def test_harvest_includes_manual_commits_after_last_run(finished_experiment):
    finished_experiment.commit_files({"solution.py": make_solution(20, 30), "NOTES.md": "Notes."})
    result = harvest(finished_experiment.root)
    assert finished_experiment.run_git("diff", result.branch, "evolve/test") == ""
    assert result.final.harvested.mean == pytest.approx(0.5 * result.final.seed.mean)


def test_harvest_fails_when_worse_under_delivered_settings(finished_experiment):
    finished_experiment.update_config(judge={"direction": "minimize"})
    assert "worse than the initial program" in harvest(finished_experiment.root).failure
    assert len(list_refs(finished_experiment)) == 2


def test_harvest_fails_when_worse_and_no_holdout_file_is_reserved(finished_experiment):
    finished_experiment.commit_files({f"holdout/{index}": "case" for index in range(7)})
    finished_experiment.update_config(judge={"direction": "minimize", "holdout_dir": "holdout"})
    result = harvest(finished_experiment.root)
    assert result.final is None
    assert "worse than the initial program on the holdout cases" in result.failure


def test_harvest_refuses_when_checkout_has_other_cases(finished_experiment):
    commit_on_main(finished_experiment, {"cases/1.txt": "only on main"})
    finished_experiment.update_config(judge={"public_dir": "cases"})
    with pytest.raises(UsageError, match=r"cases/1\.txt differs"):
        harvest(finished_experiment.root)


@pytest.mark.parametrize("as_patch", [False, True])
@pytest.mark.long
def test_harvest_includes_task_files_when_committed_on_evolve_branch(tmp_path, as_patch):
    with ModelServer(make_improving_model()) as server:
        notes = "first\n\n\n\nlast\n"
        experiment = Experiment(
            tmp_path, {"old.txt": "", "notes.txt": notes}, models=make_models_config(server)
        )
        experiment.run_git("branch", "main")
        commit_on_main(experiment, {"notes.txt": notes.replace("first", "FIRST")})
        (experiment.root / "old.txt").unlink()
        (experiment.root / "table.bin").write_bytes(b"\xff\0")
        branch_files = {
            "solution.py": make_program(-5),
            "helper.py": "K = 2\n",
            "notes.txt": notes.replace("last", "LAST"),
        }
        experiment.commit_files(branch_files)
        experiment.run_cli("evolve")
    options = ["--generation", 1, "--patch", tmp_path / "all.patch"] if as_patch else []
    for step in experiment.run_json("harvest", *options)["next_steps"][-3:]:
        experiment.run_git(*step.split()[1:])
    assert experiment.run_git("diff", "--name-only", "main", "evolve/test") == "notes.txt"
    assert experiment.run_git("show", "main:notes.txt").split() == ["FIRST", "LAST"]


@pytest.mark.long
def test_harvest_applies_over_merged_champion_without_final_score_when_holdout_is_small(tmp_path):
    cases = {f"holdout/{number}.txt": "" for number in range(7)}
    with ModelServer(make_improving_model()) as server:
        experiment = Experiment(
            tmp_path, cases, models=make_models_config(server), judge={"holdout_dir": "holdout"}
        )
        experiment.run_git("branch", "main")
        experiment.run_git("branch", "trunk")
        experiment.run_git("config", "branch.evolve/test.ratchetSeedBranch", "trunk")
        experiment.run_cli("evolve")
        assert "too few files" in experiment.run_cli("harvest").stdout
        experiment.run_git("branch", "--force", "trunk", "review/test-g1")
        experiment.run_cli("evolve", "--generations", 2)
    for name in ("review/test-g2", "review/test-g2-2"):
        result = harvest(experiment.root, print)
        assert (result.branch, result.onto, result.final) == (name, "trunk", None)
    assert experiment.run_git("show", "review/test-g2:solution.py") == make_program(2).strip()
    assert status(experiment.root).holdout_looks == 2
