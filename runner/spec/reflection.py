"""Generates the next seed with the `wonder` and `generate_next_seed` steps.

Only the user may change the goal or a constraint, so the model's reply cannot contain them.
"""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from ...kernel.experiment.config import Text
from ...kernel.file_trees import Files
from ..search.stagnation import detect_stagnation, select_lateral_role
from .evaluation_results import Evaluation
from .prompts import build_prompt, format_file_listing
from .seed_registry import assign_seed_id
from .seeds import MAX_CRITERIA, OntologyField, Seed
from .session import Session


class WonderReply(BaseModel):
    questions: list[Text] = Field(max_length=10)


class ReflectionReply(BaseModel):
    fields: list[OntologyField]
    new_criteria: list[Text] = Field(max_length=5)


def generate_next_seed(
    session: Session, step_prefix: str, seed: Seed, evaluations: Sequence[Evaluation], files: Files
) -> tuple[Seed, list[str]]:
    """Return the child of `seed`, and the questions that produced it."""
    last_evaluation = evaluations[-1]
    # Include only verdicts: a reason may name a check, and the new seed is shown to the proposer.
    lines = [
        f"{result.verdict}: {result.description}"
        for result in (*last_evaluation.criteria, *last_evaluation.constraints)
    ]
    evaluator_reasons = last_evaluation.semantic.reasons if last_evaluation.semantic else ""
    sections = {
        "The seed": seed.to_public_yaml(),
        f"Its evaluation: {last_evaluation.verdict}": "\n".join([*lines, evaluator_reasons]),
    }
    text = build_prompt("wonder", "ontologist", sections, format_file_listing(files, [], seed.goal))
    questions = session.request_json(f"{step_prefix}wonder", text, WonderReply).questions

    verified_fractions = [
        sum(result.verdict == "verified" for result in evaluation.criteria) / len(evaluation.criteria)
        for evaluation in evaluations
    ]
    pattern = (
        None
        if last_evaluation.verdict == "verified"
        else detect_stagnation([evaluation.reason for evaluation in evaluations], verified_fractions)
    )
    role = select_lateral_role(pattern, seed.metadata.lateral_role or "")
    text = build_prompt(
        "reflect", role or "seed-architect", sections | {"The open questions": "\n".join(questions)}
    )
    reply = session.request_json(f"{step_prefix}reflect", text, ReflectionReply)

    data, known_descriptions = seed.to_dict(), {criterion.description for criterion in seed.criteria}
    new_criteria = [text for text in dict.fromkeys(reply.new_criteria) if text not in known_descriptions]
    existing_criteria = [criterion.model_dump(exclude_defaults=True) for criterion in seed.criteria]
    data["acceptance_criteria"] = [*existing_criteria, *new_criteria][:MAX_CRITERIA]
    data["ontology_schema"]["fields"] = [field.model_dump(exclude_defaults=True) for field in reply.fields]
    child_data = session.load_or_compute_step(
        f"{step_prefix}seed", lambda: assign_seed_id(data, parent_seed_id=seed.id, lateral_role=role or None)
    )
    return Seed.model_validate(child_data), questions
