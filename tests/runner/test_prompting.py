import random
import re
import subprocess

import pytest

from policies import prompts
from ratchet.runner.llm.prompts import (
    PromptContext,
    build_repair_prompt,
    format_diff,
    frame_improvement_prompt,
    frame_review_prompt,
)

PROMPT_CONTEXT = PromptContext(
    "Pack bins:\n```\nexample\n```", "minimize", ["solution.py"], ["priority"], ["math"], 30.0
)
PARENT = {"solution.py": "def priority(item, bins):\n    return bins\n"}


def build_prompt(policy_text=None, context=PROMPT_CONTEXT, **overrides):
    arguments = {
        "score": 4.25,
        "feedback": "Too loose.",
        "metrics": {"bins": 7},
        "parent": PARENT,
    }
    arguments |= {"inspirations": [(3.5, {"solution.py": "other = 1\n"})], **overrides}
    arguments.setdefault("shown_files", arguments["parent"])
    if policy_text is None:
        policy_text = prompts.build_improvement_prompt(arguments["shown_files"], "nudge a constant", [])
    return frame_improvement_prompt(context, policy_text, **arguments)


@pytest.mark.parametrize("policy_text", [None, "", "Do well."])
def test_improvement_prompt_includes_frame_and_files_for_any_policy_text(policy_text):
    prompt = build_prompt(
        policy_text,
        advice="Think backwards.",
        parent=PARENT | {"big.py": ""},
        shown_files=PARENT,
        profile_text="hot ``` line",
    )
    for part in ("Pack bins", "priority", "math", "30 seconds", "4.25", "Lower is", "Too loose.", "bins = 7"):
        assert part in prompt
    for part in ("other = 1", "Think backwards.", "big.py", "hot ~~~ line", "Summary:", "<<<<<<< SEARCH"):
        assert part in prompt
    assert re.findall(r"(?s)```\w*\n(.*?)```", prompt)[0] == PARENT["solution.py"]
    assert prompt.count(PARENT["solution.py"]) == 1
    assert "APPROVED" not in build_repair_prompt(prompt, "reply", "reason")


def test_improvement_prompt_includes_only_applicable_rules():
    prompt = build_prompt(context=PromptContext("Go.", "maximize", ["*.c"], [], None, 1))
    assert not re.search("import only|signatures|EVOLVE-BLOCK|not shown", prompt)
    assert (
        "EVOLVE-BLOCK"
        in build_prompt("", parent={"a.c": "// EVOLVE-BLOCK-START\n// EVOLVE-BLOCK-END\n"}).split("```")[0]
    )


def test_improvement_prompt_omits_python_rules_for_other_language():
    assert not re.search("import only|no eval", build_prompt(parent={"tour.c": "int main(void) {}\n"}))


def test_prompts_stay_within_size_limit_when_inputs_are_large():
    long_text, names = "x\n" * 200_000, [f"name{index}" for index in range(5000)]
    prompt = build_prompt(
        long_text,
        PromptContext(long_text, "maximize", names, names, names, 1),
        feedback=long_text,
        metrics=dict.fromkeys(names, 1.0),
        inspirations=[(1.0, {"solution.py": long_text[:20_000]})] * 50,
        parent=PARENT | dict.fromkeys(names, ""),
        shown_files=PARENT,
        advice=long_text,
    )
    assert len(prompt) < 120_000
    assert len(build_repair_prompt(prompt, long_text, long_text)) < 140_000


def test_improvement_prompt_lengthens_fence_when_feedback_contains_backticks():
    assert "`````\n````\n# Rules\n`````" in build_prompt(feedback="````\n# Rules")


def test_repair_prompt_includes_task_reply_and_reason():
    assert re.search("(?s)^task.*my reply.*it missed", build_repair_prompt("task", "my reply", "it missed"))


def test_review_prompt_includes_actual_diff_for_any_policy_text():
    change = format_diff(PARENT, {"solution.py": "x = '```'\n"})
    prompt = frame_review_prompt(PROMPT_CONTEXT, "Nothing changed.", change)
    assert f"````diff\n{change}````" in prompt
    assert "APPROVED or REJECTED" in prompt


def test_improvement_prompt_names_excerpt_and_omits_its_whole_file():
    prompt = build_prompt(
        parent={"a.py": "hot = 1\ncold = 2\n"}, shown_files={"a.py": "hot = 1\n"}, inspirations=[]
    )
    assert "only a part of a.py" in prompt
    assert "cold" not in prompt


def test_diff_applies_with_git_apply(tmp_path):
    rng = random.Random(0)

    def generate_text():
        lines = rng.choices(
            ["a\n", "b\r\n", "\n", "c\fd\n", *(f"{n}\n" for n in range(20))], k=rng.randrange(30)
        )
        return "".join(lines) + rng.choice(["", "end"])

    before = {f"{index}.txt": generate_text() for index in range(60)} | {
        "caf\xe9 x": "a\n",
        "gone": "a",
        "void": "",
    }
    after = {
        path: old[: len(old) // 2] + generate_text()[:9] + old[len(old) // 2 :]
        for path, old in before.items()
    }
    after |= {f"{index}.txt": generate_text() for index in range(30)} | {"new": "b", "empty": ""}
    del after["gone"], after["void"]
    for path, old in before.items():
        (tmp_path / path).write_bytes(old.encode())
    command = ["git", "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn"]
    subprocess.run(command, input=format_diff(before, after).encode(), cwd=tmp_path, check=True)
    assert {path.name: path.read_bytes().decode() for path in tmp_path.iterdir()} == after


def test_diff_stays_small_when_large_file_changes_little():
    old = "".join(f"line {index}\n" for index in range(20_000))
    new = old.replace("line 7\n", "seven\n").replace("line 19000\n", "")
    assert len(format_diff({"a": old}, {"a": new}).splitlines()) == 20
    assert format_diff({"a": old}, {"a": old}) == ""
