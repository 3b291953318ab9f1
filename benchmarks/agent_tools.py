"""Times each of the agent proposer's tools in an experiment, with no model.

    python -m benchmarks.agent_tools DIRECTORY [--break-function FILE:FUNCTION] [--verbose]

Each round adds a comment to the largest evolvable Python file, so that no result comes from a cache.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.project_tests import break_function
from ratchet.kernel.git.repository import Repo
from ratchet.kernel.ledger import Ledger
from ratchet.kernel.ledger.candidates import Candidate
from ratchet.runner.config.settings import load_settings
from ratchet.runner.evolution.proposers.agent.tool_lanes import ToolLanes
from ratchet.runner.evolution.proposers.agent.toolbox import create_toolbox
from ratchet.runner.runtime.experiment_runtime import open_runtime
from tests.support.tool_calls import call_tool

ROUND_COUNT = 5


def list_calls(path: str, text: str, entry: str, round_number: int) -> list[tuple[str, dict[str, Any]]]:
    marker = "# EVOLVE-BLOCK-END"
    comment = f"# Round {round_number}\n"
    new_text = text.replace(marker, comment + marker) if marker in text else text + comment
    return [
        ("list_files", {}),
        ("read_file", {"path": path}),
        ("search_code", {"pattern": r"def \w+\("}),
        ("edit_file", {"path": path, "new_text": new_text}),
        ("run_command", {"command": "python -", "stdin": f"import {entry}"}),
        ("profile_candidate", {}),
        ("evaluate_public", {}),
        ("run_tests", {}),
        ("read_history", {}),
        ("write_note", {"text": "A note."}),
        ("submit_candidate", {"summary": "Add a comment."}),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print the results of the first round")
    parser.add_argument("--break-function", metavar="FILE:FUNCTION", help="also time a failing run_tests")
    arguments = parser.parse_args()
    repo, durations = Repo(arguments.directory.resolve()), defaultdict(list)
    settings, commit = load_settings(repo.root), str(repo.resolve_commit())
    with open_runtime(repo, settings, commit, print) as runtime, Ledger(runtime.run_directory) as ledger:
        evaluator, task = runtime.primary, runtime.primary.task
        evaluator.measure_baseline(task.files, commit)
        branch, candidate = ledger.open_branch("benchmark"), Candidate(task.layer)
        branch.candidates.insert_candidate(candidate)
        lanes = ToolLanes(evaluator.lanes)
        toolbox = create_toolbox(evaluator, lanes, branch, settings.search.agent, candidate, task.files)
        path = max(
            (path for path in task.files if path.endswith(".py")), key=lambda path: len(task.files[path])
        )
        for round_number in range(ROUND_COUNT):
            for name, values in list_calls(path, task.files[path], task.layout.entry, round_number):
                start_time = time.perf_counter()
                result = call_tool(toolbox, name, **values)
                durations[name].append(time.perf_counter() - start_time)
                assert not result.is_error, result.text
                if arguments.verbose and not round_number:
                    print(f"--- {name}\n{result.text}")
            if arguments.break_function:
                path_to_break, _, function_name = arguments.break_function.partition(":")
                broken_source = break_function(task.files[path_to_break], function_name)
                call_tool(toolbox, "edit_file", path=path_to_break, new_text=broken_source)
                start_time = time.perf_counter()
                assert call_tool(toolbox, "run_tests").is_error
                durations["run_tests, failing"].append(time.perf_counter() - start_time)
                call_tool(toolbox, "edit_file", path=path_to_break, action="revert")
    print(f"{len(task.files)} evolvable files, {sum(map(len, task.files.values())):,} characters")
    for name, seconds in durations.items():
        print(f"{name:<20}{median(seconds) * 1000:>9.1f} ms")


if __name__ == "__main__":
    main()
