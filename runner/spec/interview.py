"""`interview` and `pm`: ask one question at a time, saving each round, until the ambiguity is low enough."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from pydantic import BaseModel

from ...kernel.errors import UsageError
from ...kernel.experiment.config import Text
from ...kernel.experiment.task import decode_text_files
from ...kernel.experiment.write_boundary import MAX_FILE_BYTES
from ...kernel.ledger import Ledger
from ...kernel.names import CONFIG
from ..common.sensitive_files import redact_secrets
from . import formulas
from .check_generation import describe_sandbox
from .context import read_context
from .jobs import INTERVIEW_JOB_KINDS, read_jobs
from .project import MANIFESTS, Project, find_root, is_seed
from .prompts import build_prompt, format_file_listing
from .session import RATING_TEMPERATURE, Caller, Session, UnitInterval, open_session

MAX_ROUNDS = 20
MAX_ASSUMED_ANSWERS = 8
MAX_TEXT_LENGTH = 50_000
MAX_FILES_READ = 200  # files of an existing project
FOCUS_BY_PURPOSE = {
    "interview": "Aim at whatever is least clear: the goal, the constraints, or how success will be observed.",
    "pm": "Ask only about the product: its users, their needs, its scope and how success is measured. "
    "Never ask how it is to be built.",
    "experiment": "The result will be a program that a search improves against a fixed judge. Aim at whatever is "
    "least clear: the function to improve, how problems are generated, what makes an answer valid, or the score.",
}


class QuestionReply(BaseModel):
    question: Text


class AssumptionReply(BaseModel):
    answer: Text


class Clarity(BaseModel):
    goal: UnitInterval
    constraints: UnitInterval
    success_criteria: UnitInterval


class ClarityWithCode(Clarity):
    existing_code: UnitInterval


@dataclass(frozen=True)
class InterviewRound:
    question: str
    answer: str
    assumed: bool = False


@dataclass
class Interview:
    id: int
    goal: str
    purpose: str  # a key of FOCUS
    manifests: list[str]  # the files that identified an existing project
    rounds: list[InterviewRound] = field(default_factory=list)
    ambiguity: float | None = None
    clarity: dict[str, float] = field(default_factory=dict)
    ready: bool = False  # whether a seed can be generated
    question: str | None = None  # the unanswered question

    def transcript(self) -> str:
        return "\n\n".join(
            f"Q: {entry.question}\nA{' (assumption)' * entry.assumed}: {entry.answer}"
            for entry in self.rounds
        )


def start_interview(
    folder: Path, goal: str, caller: Caller, *, context: str = "", purpose: str = "interview"
) -> Interview:
    """Start an interview and return it with its first question. `context` is extra text for the model."""
    arguments = {"goal": require_text(goal, "goal"), "context": context and require_text(context, "context")}
    kind = "pm" if purpose == "pm" else "interview"
    with open_session(folder, caller, kind, goal, arguments | {"purpose": purpose}) as job_session:
        return _advance_interview(job_session, more=False)


def continue_interview(
    folder: Path, number: int | None, caller: Caller, *, answer: str | None = None, more: bool = False
) -> Interview:
    """Record `answer` to the open question, or return that question again if `answer` is None.

    A ready interview asks another question only if `more` is set.
    """
    with reopen_interview(folder, number, caller) as session:
        if answer is not None:
            state = read_interview(session)
            if not state.question:
                raise UsageError(f"Interview {state.id} has no open question.")
            session.save_step(
                f"answer/{len(state.rounds) + 1}",
                vars(InterviewRound(state.question, require_text(answer, "answer"))),
            )
        return _advance_interview(session, more)


@contextmanager
def reopen_interview(directory: Path, number: int | None, caller: Caller) -> Iterator[Session]:
    """Open the session of interview `number`, or of the latest interview if it is None."""
    jobs = []
    if ledger := Ledger.open_existing(find_root(directory)):
        with ledger:
            jobs = [
                job
                for job in read_jobs(ledger)
                if job.kind in INTERVIEW_JOB_KINDS and number in (None, job.id)
            ]
    if not jobs:
        raise UsageError(
            f'There is no interview {number or "here"}. Start one with: ratchet interview "GOAL"'
        )
    job = jobs[-1]
    with open_session(
        directory, Caller(caller.model or job.model, caller.say), job.kind, job.goal, {}, job.id
    ) as job_session:
        job_session.stop_reason = job.stop_reason
        yield job_session


def assume_answers(session: Session, requirements: Sequence[str]) -> list[str]:
    """Have the model answer every question for the user. Return the assumed answers."""
    state = _advance_interview(session, more=False)
    while state.question:
        step = f"answer/{len(state.rounds) + 1}"
        sections = get_interview_sections(session, state) | {"The open question": state.question}
        text = build_prompt(
            "assume",
            "",
            sections,
            get_existing_code(session),
            sandbox=describe_sandbox(session, requirements),
        )
        answer = session.request_json(step, text, AssumptionReply).answer
        session.on_message(f"Q: {state.question}\nAssumed: {answer}")
        session.save_step(step, vars(InterviewRound(state.question, answer, assumed=True)))
        state = _advance_interview(session, more=False, max_rounds=MAX_ASSUMED_ANSWERS)
    return [interview_round.answer for interview_round in state.rounds]


def read_interview(session: Session) -> Interview:
    """Load the interview from the ledger, without a model call."""
    goal, purpose = session.arguments["goal"], session.arguments.get("purpose", "interview")
    manifests = session.load_or_compute_step("existing", lambda: _read_existing_code(session.project, goal))[
        "manifests"
    ]
    state = Interview(session.job_id, goal, purpose, manifests)
    while saved_round := session.load_step(f"answer/{len(state.rounds) + 1}"):
        state.rounds.append(InterviewRound(**saved_round))
    if clarity := session.load_step(f"clarity/{len(state.rounds)}"):
        state.clarity, state.ambiguity = (
            clarity,
            formulas.compute_ambiguity(clarity, "existing_code" in clarity),
        )
    state.ready = formulas.is_clear(len(state.rounds), state.ambiguity)
    state.question = session.load_step(f"question/{len(state.rounds) + 1}")
    return state


def get_interview_sections(session: Session, state: Interview) -> dict[str, str]:
    servers = session.settings.context_servers
    return {
        "The goal": state.goal,
        "Context": session.arguments["context"],
        **session.load_or_compute_step(
            "context", lambda: read_context(servers, state.goal, session.on_message)
        ),
        "The interview": state.transcript(),
    }


def get_existing_code(session: Session) -> str:
    return str(session.load_step("existing")["code"])


def require_text(text: str, name: str) -> str:
    if not text.strip() or len(text) > MAX_TEXT_LENGTH:
        raise UsageError(f"The {name} must be some text, of at most {MAX_TEXT_LENGTH:,} characters.")
    return text.strip()


def _advance_interview(session: Session, more: bool, max_rounds: int = MAX_ROUNDS) -> Interview:
    state = read_interview(session)
    round_count, sections, code = (
        len(state.rounds),
        get_interview_sections(session, state),
        get_existing_code(session),
    )
    if round_count and not state.clarity:
        schema = ClarityWithCode if code else Clarity
        existing_code_item = (
            ';\n- "existing_code": how the change fits into the code that exists' if code else ""
        )
        example = json.dumps(dict.fromkeys(schema.model_fields, 0.0))
        text = build_prompt("clarity", "", sections, code, existing=existing_code_item, shape=example)
        rating = session.request_json(f"clarity/{round_count}", text, schema, temperature=RATING_TEMPERATURE)
        session.save_step(f"clarity/{round_count}", rating.model_dump())
        state = read_interview(session)
    if not state.question and round_count < max_rounds and (more or not state.ready):
        scores = {"Clarity so far, from 0 to 1": json.dumps(state.clarity) if round_count else ""}
        text = build_prompt(
            "question", "interviewer", sections | scores, code, focus=FOCUS_BY_PURPOSE[state.purpose]
        )
        state.question = session.request_json(f"question/{round_count + 1}", text, QuestionReply).question
        session.save_step(f"question/{round_count + 1}", state.question)
    session.stop_reason = "ready" if state.ready else "waiting for an answer"
    return state


def _read_existing_code(project: Project, goal: str) -> dict[str, object]:
    """Return the manifests and code of a project that has a manifest or a Python file.

    Files that are hidden from proposers are excluded.
    """
    root, paths, hidden_paths = project.root, project.list_paths(), project.judge_paths
    manifests = [
        path
        for path in paths
        if path.count("/") < 2 and any(fnmatch(Path(path).name, name) for name in MANIFESTS)
    ]
    if not manifests and not any(path.endswith(".py") for path in paths):
        return {"manifests": [], "code": ""}
    files = {}
    for path in sorted(paths, key=lambda path: (path not in manifests, path.count("/")))[:MAX_FILES_READ]:
        file = root / path
        is_visible = path != CONFIG and path[0] != "." and not any(map(file.is_relative_to, hidden_paths))
        if is_visible and file.is_file() and not file.is_symlink() and file.stat().st_size <= MAX_FILE_BYTES:
            files[path] = file.read_bytes()
    texts = {
        path: redact_secrets(text)
        for path, text in decode_text_files(files.items()).items()
        if not is_seed(path, text)
    }
    return {"manifests": manifests, "code": format_file_listing(texts, [*manifests, "README.md"], goal)}
