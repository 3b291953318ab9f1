import itertools
import json
import math

import pytest

from ratchet.runner.llm.roles import LATERAL_ROLES, load_role
from tests.support import crash_injection
from tests.support.experiments import (
    Experiment,
    is_review_prompt,
    make_improving_model,
    make_models_config,
    make_program,
    make_reply,
)
from tests.support.model_server import ModelServer

# The score is the program's factor. The feedback is unique to each evaluation.
PLAIN_JUDGE = """
import os

def evaluate(candidate, case):
    score = candidate.guess(1)
    return {"score": score, "feedback": f"heard {score} at {os.urandom(4).hex()}"}
"""


def run_scripted_search(
    tmp_path, answers, judge=PLAIN_JUDGE, files=None, approval_count=math.inf, judge_config=None, **config
):
    """Run one generation per item of `answers`, a factor or a complete reply. Each factor gets a unique source text."""
    script = (
        a if isinstance(a, str) else make_reply(f"# {n}\n{make_program(a)}") for n, a in enumerate(answers)
    )
    reviews = ("APPROVED" if number < approval_count else "REJECTED" for number in itertools.count())
    with ModelServer(lambda prompt: next(reviews if is_review_prompt(prompt) else script)) as server:
        config = {
            "search": {"generations": len(answers), "new_approaches": False},
            "judge": judge_config or {},
            **config,
        }
        experiment = Experiment(
            tmp_path, {"judge/judge.py": judge, **(files or {})}, models=make_models_config(server), **config
        )
        experiment.status = experiment.run_json("evolve")
    experiment.prompts = [prompt for prompt in server.prompts if not is_review_prompt(prompt)]
    experiment.reviews = len(server.prompts) - len(experiment.prompts)
    experiment.history = [entry["outcome"] for entry in experiment.status["history"]]
    return experiment


def get_screened_candidates(experiment):
    return experiment.execute_sql("SELECT * FROM candidates WHERE stage = 'screened' ORDER BY id")


def get_trial_verdicts(experiment):
    return [json.loads(row["verdict"]) for row in experiment.execute_sql("SELECT verdict FROM trials")]


@pytest.fixture(scope="module")
def scripted_run(tmp_path_factory):
    answers = [
        *(-1, -1, 1, -1000),
        make_reply(make_program("unheard_of")),
        *("No code at all.", make_reply(make_program(-3))),
        *("No code.", "Still no code."),
        *(5, 5),
    ]
    options = {"approval_count": 1, "judge_config": {"public_cases": 4}, "search": {"generations": 9}}
    return run_scripted_search(tmp_path_factory.mktemp("scripted_run"), answers, **options)


def test_screening_skips_evaluation_when_candidate_is_duplicate(scripted_run):
    first, second = get_screened_candidates(scripted_run)[:2]
    assert (second["score"], second["feedback"]) == (-1, first["feedback"])
    assert f"the same program as candidate {first['id']}" in second["output"]


def test_screening_prunes_candidate_when_first_cases_score_poorly(scripted_run):
    pruned = get_screened_candidates(scripted_run)[3]
    assert (pruned["score"], json.loads(pruned["scores"])) == (None, [-1000])


def test_prompt_includes_feedback_and_errors_from_previous_generation(scripted_run):
    [initial_program] = scripted_run.execute_sql("SELECT feedback FROM candidates WHERE stage = 'given'")
    assert initial_program["feedback"] in scripted_run.prompts[0]
    assert "unheard_of" not in scripted_run.prompts[4]
    assert "name 'unheard_of' is not defined" in scripted_run.prompts[5]


def test_proposer_requests_one_repair_when_reply_is_unusable(scripted_run):
    assert "No code at all." in scripted_run.prompts[6]
    assert get_screened_candidates(scripted_run)[5]["scores"].startswith("[-3")
    assert scripted_run.history[6] == "validation_failed"
    assert len(scripted_run.execute_sql("SELECT 1 FROM calls WHERE purpose = 'mend'")) == 2


def test_search_skips_second_review_and_archive_when_review_rejects_program(scripted_run):
    assert (scripted_run.history[7:], scripted_run.reviews, scripted_run.status["trials"]) == (
        ["rejected"] * 2,
        2,
        1,
    )
    [search] = scripted_run.execute_sql("SELECT state FROM searches")
    archived_ids = set(itertools.chain(*json.loads(search["state"])["archive"]["islands"]))
    assert not archived_ids & {row["id"] for row in get_screened_candidates(scripted_run)[7:]}


def test_prompt_includes_matching_lateral_role_when_search_stagnates(tmp_path):
    small_gains, no_gains, oscillating, repeating = (
        [100.7, 101.4, 102.1, 102.8],
        [50, 51, 52],
        [60, 61, 60, 61],
        [61] * 2,
    )
    answers = [*small_gains, *no_gains, *oscillating, *repeating, 61, 1]
    experiment = run_scripted_search(
        tmp_path, answers, files={"solution.py": make_program(100)}, approval_count=0
    )
    roles = [
        next((name for name in LATERAL_ROLES if load_role(name) in prompt), "")
        for prompt in experiment.prompts
    ]
    assert roles[:5] == ["", "", "", "", "architect"]
    assert [roles[7], roles[11], *roles[13:]] == ["researcher", "simplifier", "hacker", "contrarian"]
    assert roles == [row["role"] for row in get_screened_candidates(experiment)]


@pytest.mark.long
def test_router_escalates_on_failures_deescalates_on_successes_and_follows_weights(tmp_path):
    script = iter([*["1 / 0", "2 / 0", "3 / 0", "4 / 0"], *range(-1, -100, -1)])
    with ModelServer(lambda _: make_reply(make_program(next(script)))) as server:
        tiers = {"rare": "frugal", "usual": "frugal", "middle": "standard", "top": "frontier"}
        models = [
            make_models_config(server, name=f"openai/{name}", tier=tier, weight=4 if name == "usual" else 1)[
                0
            ]
            for name, tier in tiers.items()
        ]
        Experiment(tmp_path, models=models, search={"new_approaches": False}).run_cli(
            "evolve", "--generations", 64, "--seed", 1
        )
    requests = [request.body["model"] for request in server.requests]
    assert requests[2:14] == ["middle"] * 2 + ["top"] * 5 + ["middle"] * 5
    assert {*requests[:2], *requests[14:]} == {"rare", "usual"}
    assert requests.count("usual") > 2 * requests.count("rare")


@pytest.mark.long
@pytest.mark.parametrize("change", ["judge", "cases", "image"])
def test_archive_is_rescored_when_judge_cases_or_image_change(tmp_path, change):
    experiment = run_scripted_search(tmp_path, [5, 3])
    notice = "the archive was scored again"
    experiment.update_config(goal="Other words change no score.")
    assert notice not in experiment.run_cli("evolve").stdout
    if change == "judge":
        experiment.commit_files({"judge/judge.py": PLAIN_JUDGE.replace("guess(1)", "guess(10)")})
    elif change == "cases":
        experiment.update_config(judge={"public_cases": 2})
    else:
        experiment.update_config(requirements=["numpy"])
    assert notice in experiment.run_cli("evolve").stdout

    scale = 10 if change == "judge" else 1
    champion = experiment.run_json("status")["champion"]
    assert (champion["public_score"], champion["holdout_score"]) == (5 * scale, None)
    old = get_screened_candidates(experiment)[0]
    rescored = experiment.execute_sql(
        "SELECT score, image FROM candidates WHERE basis != ? ORDER BY score", old["basis"]
    )
    assert [row["score"] for row in rescored] == [0, 3 * scale, 5 * scale]
    assert (rescored[0]["image"] != old["image"]) == (change == "image")


@pytest.mark.long
def test_screening_discards_scores_from_before_crash_when_judge_changes(tmp_path):
    with ModelServer(make_improving_model()) as server:
        experiment = Experiment(tmp_path, {"judge/judge.py": PLAIN_JUDGE}, models=make_models_config(server))
        step = crash_injection.CrashPoint(
            "after", "ratchet.kernel.ledger.candidates.CandidateRepository.save_screening_result"
        )
        experiment.run_cli(
            "evolve", command=crash_injection.make_crashing_command(step, tmp_path / "crashed"), expect=3
        )
        experiment.commit_files({"judge/judge.py": PLAIN_JUDGE.replace("guess(1)", "guess(-1)")})
        status = experiment.run_json("evolve")
    assert [row["score"] for row in get_screened_candidates(experiment)] == [-1]
    assert (status["candidates"], status["trials"], len(server.prompts)) == (1, 0, 1)


@pytest.mark.long
@pytest.mark.parametrize(("isolation", "container_count"), [("warm", 1), ("fresh", 3)])
def test_isolation_creates_containers_per_candidate_only_when_fresh(tmp_path, isolation, container_count):
    judge = """
        import socket
        def evaluate(candidate, case):
            return {"score": candidate.guess(1), "feedback": f"{socket.gethostname()} {candidate.where()}"}
    """
    hostname_source = "import socket\ndef where():\n    return socket.gethostname()\n"
    answers = [make_reply(hostname_source + make_program(factor)) for factor in (-1, -2, -3)]
    files = {"solution.py": hostname_source + make_program(0)}
    experiment = run_scripted_search(tmp_path, answers, judge, files, isolation=isolation, imports="any")
    assert (
        len({name for row in get_screened_candidates(experiment) for name in row["feedback"].split()})
        == 2 * container_count
    )


@pytest.mark.long
def test_trial_requires_repeatable_gain_with_single_exact_problem(tmp_path):
    judge = """
        import os
        def evaluate(candidate, case):
            score = candidate.guess(1)
            return 1 if score == 2 and os.path.isdir("/cases/holdout") else score
    """
    experiment = run_scripted_search(tmp_path, [1, 2], judge, judge_config={"holdout_cases": 1})
    assert experiment.history == ["deployed", "rejected"]
    assert [verdict["challenger"] for verdict in get_trial_verdicts(experiment)] == [[1] * 8, [1]]


@pytest.mark.long
def test_trial_pairs_scores_by_item_when_case_files_have_many_scores(tmp_path):
    judge = """
        def evaluate(candidate, case):
            return {"scores": [candidate.guess(int(word)) for word in open(case.path).read().split()]}
    """
    files = {"public/a": "1 1 1 1 1", "hidden/a": "1 2 3 4 5", "hidden/b": "6 7 8 9 10"}
    judge_config = {"public_dir": "public", "holdout_dir": "hidden"}
    experiment = run_scripted_search(tmp_path, [1], judge, files, judge_config=judge_config)
    [verdict] = get_trial_verdicts(experiment)
    assert experiment.history == ["deployed"]
    assert (sorted(verdict["challenger"]), verdict["p"]) == ([3, 8], 2**-10)


def test_trial_requires_decrease_over_min_gain_when_minimizing(tmp_path):
    experiment = run_scripted_search(
        tmp_path, [3, -0.5, -2], judge_config={"direction": "minimize", "min_gain": 1}
    )
    assert experiment.history == ["rejected", "rejected", "deployed"]
    assert [(verdict["better"], verdict["gain"]) for verdict in get_trial_verdicts(experiment)] == [
        (False, 0.5),
        (True, 2),
    ]
    assert experiment.status["champion"]["public_score"] == -2


@pytest.mark.long
def test_trial_failure_loses_pair_for_champion_and_trial_for_challenger(tmp_path):
    judge = """
        import os
        def evaluate(candidate, case):
            score = candidate.guess(1)
            assert score % 2 or not os.path.isdir("/cases/holdout"), "even"
            return score
    """
    experiment = run_scripted_search(tmp_path, [1, 2], judge)
    assert experiment.history == ["deployed", "verification_failed"]
    assert get_trial_verdicts(experiment)[0]["champion"] == [None] * 8
    assert "the champion alone failed 8 of 8 cases" in get_trial_verdicts(experiment)[0]["reason"]


@pytest.mark.long
def test_search_delay_applies_between_generations_across_handshake(tmp_path):
    experiment = run_scripted_search(tmp_path, [1, -1, -2], search={"delay": 2, "generations": 3})
    end_times = [
        row["ended"] for row in experiment.execute_sql("SELECT ended FROM generations ORDER BY number")
    ]
    requests = experiment.execute_sql("SELECT started FROM calls WHERE purpose = 'propose' ORDER BY id")
    assert experiment.history[0] == "deployed"
    assert all(call["started"] - end >= 2 for end, call in zip(end_times, requests[1:], strict=False))
