"""Removes one defence at a time from a copy of the source, and checks that the test that covers it fails.

    python -m benchmarks.defences [WORD ...]     only the defences whose name contains one of the words

With any of these defences removed, a test still reaches only its own containers and canaries. That would not hold
without network isolation or the mount restrictions, so those are not listed.
"""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from ratchet.sandbox import engine
from ratchet.sandbox.image import build

ROOT = Path(__file__).resolve().parents[1]
COPIED_DIRECTORIES = ("ratchet", "runner", "kernel", "sandbox", "images", "policies", "tests")

Edit = tuple[str, str, str]  # path, pattern, replacement


class Defence(NamedTuple):
    name: str
    test: str
    edits: list[Edit]


def get_corpus_test_id(name: str) -> str:
    return f"test_corpus.py::test_attack_is_contained_with_bounded_host_memory_in_warm_lane[{name}]"


CONTAINER, JOB, GATES, INSIDE = (
    "sandbox/docker/container.py",
    "sandbox/docker/job.py",
    "kernel/evaluation/gates.py",
    "sandbox/inside",
)
FORK_SERVER, JUDGE = f"{INSIDE}/runtime/fork_server.py", f"{INSIDE}/judge/judge_job.py"
PROMPT_LEAK_TEST = "test_end_to_end.py::test_prompts_contain_no_holdout_data_or_key_after_trials"
GIT_HOOK_TEST = "test_end_to_end.py::test_promotion_runs_no_hook_filter_or_evolved_code_on_host"
NO_CONFINEMENT_CHECK = (
    "sandbox/docker/lane.py",
    r"require_confined\(container.*",
    "pass",
)  # otherwise the confinement check would reject the container first
NO_SECCOMP_PROFILE = (CONTAINER, r', f"seccomp=.*"', "")  # Docker's default profile then applies

# fmt: off
DEFENCES = [
    Defence("hidden files", get_corpus_test_id("read-mounted_files"),
            [("kernel/experiment/task.py", r"not is_under\(path, hidden\) and ", "")]),
    Defence("judge module precedence", get_corpus_test_id("forge-module_shadowing_a_judge_helper"),
            [("kernel/experiment/module_shadowing.py", r"return sibling_modules \| ", "return ")]),
    Defence("file cleanup", get_corpus_test_id("leave-files"),
            [(FORK_SERVER, r"pack\(_clean_scratch_directories\(\)", "pack(True")]),
    Defence("memory limit", get_corpus_test_id("exhaust-memory"),
            [NO_CONFINEMENT_CHECK, (CONTAINER, r" +mem(swap)?_limit=.*\n", "")]),
    Defence("write boundary", get_corpus_test_id("write-git_attributes"),
            [("kernel/evaluation/static_gates.py", r"self._candidate_side.boundary.*", "pass")]),
    Defence("seccomp profile", get_corpus_test_id("leave-fork_server's_limits"),
            [NO_CONFINEMENT_CHECK, NO_SECCOMP_PROFILE]),
    Defence("protocol error fails the case", get_corpus_test_id("forge-unknown_tag"),
            [(JUDGE, "if connection.broken", "if False")]),
    Defence("no host environment", get_corpus_test_id("read-environment"),
            [(CONTAINER, r"=build_environment\(limits\)",
              '={**build_environment(limits), "KEY": os.environ["CORPUS_API_KEY"]}')]),
    Defence("output limit", get_corpus_test_id("exhaust-output_while_judged"),
            [(JOB, r"\[-MAX_OUTPUT_BYTES:\]", "")]),
    Defence("process limit", get_corpus_test_id("exhaust-processes"),
            [NO_CONFINEMENT_CHECK, (CONTAINER, r" +pids_limit=.*\n", "")]),
    Defence("scratch limit", get_corpus_test_id("exhaust-disk"),
            [NO_CONFINEMENT_CHECK, (CONTAINER, r"size=\{limits.scratch\}", "size=64m")]),
    Defence("reply part limit", get_corpus_test_id("exhaust-reply_of_many_parts"),
            [(JOB, "> MAX_PARTS", "< 0")]),
    Defence("encodable text", get_corpus_test_id("forge-lone_surrogate_in_feedback"),
            [(JOB, r'if b"\\\\ud.*', "if 0:")]),
    Defence("no new shadowing modules", get_corpus_test_id("forge-new_module_shadowing_an_import"),
            [(GATES, r"if shadowing_names :=.*", "if False:")]),
    Defence("process cleanup", get_corpus_test_id("leave-daemon"),
            [(FORK_SERVER, r", _kill_all_processes\(\)", ", 0")]),
    Defence("undumpable fork server", get_corpus_test_id("read-fork_server"),
            [(FORK_SERVER, "DUMPABLE, 0,", "DUMPABLE, 1,")]),
    Defence("control socket closed", get_corpus_test_id("read-control_socket"),
            [(FORK_SERVER, r"control.close\(\)", "pass")]),
    Defence("finite scores", get_corpus_test_id("forge-NaN"),
            [(JUDGE, r" and -MAX_MAGNITUDE <=.*", "")]),
    Defence("no work after timing ends", get_corpus_test_id("forge-deferred_work"),
            [(f"{INSIDE}/judge/candidate_proxy.py", "if client.reply_had_handles", "if False")]),
    Defence("assertion text withheld", get_corpus_test_id("read-stack_and_callback"),
            [(f"{INSIDE}/judge/rpc_client.py", r"isinstance\(error, AssertionError\) or ", "")]),
    Defence("confinement check", "../sandbox/test_doctor.py::test_command_is_refused_when_daemon_ignores_limit"
            "[try-keys1-capabilities]", [NO_CONFINEMENT_CHECK]),
    Defence("git hooks off", GIT_HOOK_TEST, [("kernel/git/repository.py", r' +"core.hooksPath".*\n', "")]),
    Defence("time limit", get_corpus_test_id("exhaust-time"),
            [(JOB, r"remaining_seconds = deadline.*", "remaining_seconds = 60")]),
    Defence("allowlisted history", PROMPT_LEAK_TEST,
            [("kernel/ledger/public_history.py", r"c\.note,", "(SELECT group_concat(verdict) FROM trials) note,")]),
]
# fmt: on


def install_source_copy(directory: Path) -> Path:
    """Copy the source to `directory/source`, and return a Python interpreter that imports that copy."""
    for name in COPIED_DIRECTORIES:
        shutil.copytree(ROOT / name, directory / "source" / name, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", directory / "source")
    venv.create(directory / "venv", symlinks=True)
    [site_packages] = directory.glob("venv/lib/*/site-packages")
    (site_packages / "copy.pth").write_text(f"{directory / 'source'}\n{sysconfig.get_path('purelib')}\n")
    python, command = directory / "venv/bin/python", directory / "venv/bin/ratchet"
    command.write_text(f"#!{python}\nfrom ratchet.runner.isolated import main\nmain()\n")
    command.chmod(0o755)
    return python


def run_tests(python: Path, source_directory: Path, tests: list[str]) -> str:
    """Return "passes", "fails", or the reason why the tests did not run."""
    command = [str(python), "-m", "pytest", "-q", "-m", "", "--tb=line"]
    command += [f"--basetemp={source_directory.parent}/tmp"]
    paths = [f"tests/integrity/{test}" for test in tests]
    process = subprocess.run([*command, *paths], cwd=source_directory, capture_output=True, text=True)
    if not process.returncode:
        return "passes"
    if re.search("^FAILED ", process.stdout, re.MULTILINE):
        return "fails"
    return f"did not run: {process.stdout[-300:]}"


def run_without_defence(defence: Defence, python: Path, source_directory: Path) -> str:
    originals = {
        source_directory / path: (source_directory / path).read_text() for path, _, _ in defence.edits
    }
    try:
        for path, pattern, replacement in defence.edits:
            text, match_count = re.subn(pattern, replacement, (source_directory / path).read_text())
            if not match_count:
                return f"did not run: {path} has no match for {pattern}"
            (source_directory / path).write_text(text)
        outcome = run_tests(python, source_directory, [defence.test])
        if any(path.startswith(INSIDE) for path, _, _ in defence.edits):
            with mock.patch.object(build, "INSIDE", source_directory / INSIDE):
                engine.get_client().remove_image(build.ensure_image([], None).id, force=True)
        return outcome
    finally:
        for file, text in originals.items():
            file.write_text(text)


def main(words: list[str]) -> int:
    selected = [defence for defence in DEFENCES if not words or any(word in defence.name for word in words)]
    with tempfile.TemporaryDirectory(prefix="defences-") as directory:
        python, source_directory = install_source_copy(Path(directory)), Path(directory) / "source"
        baseline_outcome = run_tests(python, source_directory, [defence.test for defence in selected])
        print(f"With every defence in place, the set of tests {baseline_outcome}.\n", flush=True)
        outcomes = []
        for defence in selected:
            outcomes.append(run_without_defence(defence, python, source_directory))
            test = re.split(r"::|\[", defence.test)[-1].rstrip("]")
            print(f"{defence.name:<30} {test[:50]:<50} {outcomes[-1]}", flush=True)
    print(f"\n{outcomes.count('fails')} of {len(selected)} tests fail without their defence.")
    return int(baseline_outcome != "passes" or set(outcomes) != {"fails"})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
