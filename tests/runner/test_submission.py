"""How a directory, a working tree or a commit becomes a candidate. No container is started."""

import shutil
from types import SimpleNamespace

import pytest

from ratchet.kernel.errors import UsageError
from ratchet.kernel.git import snapshot
from ratchet.runner.config.settings import load_settings
from ratchet.runner.runtime import experiment_runtime
from ratchet.runner.runtime.submission import build_submitted_program
from ratchet.runner.runtime.submission_source import resolve_source
from tests.support.experiments import Experiment, write_files

PROMOTION_MESSAGE = "Promote\n\nRatchet-Generation: 1"


def make_module(first=0, last=0):
    return f"FIRST = {first}\n\n\ndef guess(x):\n    return (FIRST + LAST) * x\n\n\nLAST = {last}\n"


@pytest.fixture
def experiment(tmp_path):
    files = {"lib/main.py": make_module(), "lib/old.py": "", "README.md": "Old.\n", ".gitignore": "build/\n"}
    experiment = Experiment(tmp_path, files, evolvable=["lib"], judge={"holdout_dir": "holdout"})
    write_files(experiment.root, {"holdout/secret-name": "1"})  # untracked
    experiment.run_git("worktree", "add", "--quiet", "-b", "agent", "../agent")
    return experiment


@pytest.fixture
def worktree(experiment):
    return experiment.root.parent / "agent"


def build_program(experiment, overlay=None, commit=None, directory=None):
    repo, source = resolve_source(directory or experiment.root, overlay, commit)
    head = repo.resolve_commit()
    snapshot.export_commit(repo, head, experiment.temp / "main/source")
    runtime = experiment_runtime._build_runtime(
        repo, load_settings(repo.root), experiment.temp, SimpleNamespace(id="image"), None, print
    )
    return build_submitted_program(runtime, head, source)


def commit_to_champion(experiment, text, message):
    write_files(experiment.root, {"lib/main.py": text})
    experiment.run_git("commit", "--quiet", "--all", "--message", message)


@pytest.mark.parametrize("kind", ["worktree", "current worktree", "clone", "commit", "checkout"])
def test_submission_has_edits_additions_and_deletions_for_each_git_source(experiment, worktree, kind):
    if kind == "clone":
        experiment.run_git("clone", "--quiet", ".", "../clone")
    directory = {"clone": worktree.with_name("clone"), "checkout": experiment.root}.get(kind, worktree)
    junk = {"build/x.so": "", **({} if kind == "commit" else {"lib/__pycache__/main.pyc": ""})}
    write_files(directory, {"lib/main.py": make_module(1), "lib/new.py": "", "README.md": "New.\n", **junk})
    (directory / "lib/old.py").unlink()
    if kind == "commit":
        experiment.run_git("-C", worktree, "add", "--all")
        experiment.run_git("-C", worktree, "commit", "--quiet", "--message", "Edit")
    arguments = {"commit": {"commit": "agent"}, "checkout": {}, "current worktree": {"directory": worktree}}
    program = build_program(experiment, **arguments.get(kind, {"overlay": directory}))
    assert program.files == {"lib/main.py": make_module(1), "lib/new.py": ""}
    assert (program.left_out, program.merged) == (["README.md"], [])
    assert program.evaluator.repo.root == experiment.root


def test_submission_keeps_missing_files_when_directory_is_plain_copy(experiment, tmp_path):
    copy = shutil.copytree(
        experiment.root, tmp_path / "copy", ignore=shutil.ignore_patterns(".git", "old.py")
    )
    program = build_program(experiment, write_files(copy, {"lib/main.py": make_module(1), "build/x.so": ""}))
    assert (program.files, program.left_out) == ({"lib/main.py": make_module(1), "lib/old.py": ""}, [])


def test_submission_ignores_judge_when_sparse_checkout_omits_it(experiment, worktree):
    experiment.run_git("-C", worktree, "sparse-checkout", "set", "lib")
    assert not (worktree / "judge").exists()
    assert build_program(experiment, worktree).files == {"lib/main.py": make_module(), "lib/old.py": ""}


@pytest.mark.parametrize(
    ("edit", "expected_reason"),
    [
        (lambda root: write_files(root, {"judge/judge.py": ""}), "'judge/judge.py' is protected"),
        (lambda root: (root / "judge/judge.py").unlink(), "'judge/judge.py' is protected"),
        (lambda root: write_files(root, {"holdout/secret-name": "2"}), "judge.holdout_dir is protected"),
        (lambda root: (root / "lib/link.py").symlink_to("../judge/judge.py"), "lib/link.py is a link"),
        (lambda root: (root / "lib/main.py").write_bytes(b"\xff"), "lib/main.py is not UTF-8"),
        (lambda root: (root / "lib/main.py").write_bytes(b"#" * 2**21), "lib/main.py is past the limit"),
    ],
)
def test_submission_fails_at_write_when_change_is_forbidden(experiment, worktree, edit, expected_reason):
    edit(worktree)
    program = build_program(experiment, worktree)
    assert (program.files, program.failure.failed_at) == (None, "write")
    assert program.failure.reason.startswith(expected_reason)


@pytest.mark.parametrize(
    ("champion", "message", "submitted", "expected"),
    [
        (make_module(last=2), PROMOTION_MESSAGE, make_module(1), make_module(1, 2)),
        (make_module(last=2), "A manual fix", make_module(1), make_module(1, 2)),
        (make_module(1), PROMOTION_MESSAGE, make_module(3), make_module(3)),  # it revises its own promotion
    ],
    ids=["promotion", "manual commit", "own promotion"],
)
def test_submission_merges_with_champion_when_stale(
    experiment, worktree, champion, message, submitted, expected
):
    commit_to_champion(experiment, champion, message)
    program = build_program(experiment, write_files(worktree, {"lib/main.py": submitted}))
    assert program.files["lib/main.py"] == expected
    assert program.merged == ([] if submitted == expected else ["lib/main.py"])


def test_submission_is_refused_when_it_conflicts_with_manual_commit(experiment, worktree):
    commit_to_champion(experiment, make_module(1), "A manual fix")
    with pytest.raises(UsageError, match=r"conflict with later commits in lib/main\.py"):
        build_program(experiment, write_files(worktree, {"lib/main.py": make_module(3)}))


@pytest.mark.parametrize(
    ("overlay", "commit", "expected_message"),
    [("absent", None, "not a directory"), (None, "--all", "has no commit"), (".", "HEAD", "not both")],
)
def test_resolve_source_rejects_invalid_arguments(experiment, overlay, commit, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        resolve_source(experiment.root, overlay, commit)
