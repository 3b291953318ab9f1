"""The keys of ratchet.yaml that define the evolvable files and their evaluation."""

import posixpath
import re
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, StringConstraints, model_validator

from ..names import ACCEPTANCE
from .config_schema import Section
from .objectives import Objective, list_objectives

MAX_OBJECTIVES = 8


def _parse_name_list(value: Any) -> Any:
    """Split a string such as `a, b` into a list. The comma in `numpy>=1, <3` is not a separator."""
    return re.split(r",\s*(?=[\w*.][^\]]*(?:\[|$))", value.strip(" ,")) if isinstance(value, str) else value


def _parse_suite_paths(value: Any) -> Any:
    """`true` selects whatever pytest collects in the project's root."""
    return ["."] * value if isinstance(value, bool) else _parse_name_list(value)


def _validate_relative_path(path: str) -> str:
    normalized_path = posixpath.normpath(path.strip().replace("\\", "/"))
    if not path.strip() or not path.isprintable() or normalized_path.split("/")[0] in ("", ".."):
        raise ValueError(f"{path} must be a relative path inside the experiment")
    return normalized_path


def _parse_byte_size(size: Any) -> Any:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]?)(?:i?b?)", str(size).strip().lower())
    if not match:
        raise ValueError("write a size such as 512m or 2g")
    value = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))
    if value < 1 << 20:
        raise ValueError(f"{size} is less than a megabyte; write a size with its unit, such as 512m")
    return value


def _parse_imports(value: Any) -> Any:
    names = _parse_name_list(value)
    if isinstance(names, list) and any(isinstance(name, str) and name.lower() == "any" for name in names):
        if len(names) > 1:
            raise ValueError("`any` allows every module, so it must be the only entry")
        return ["any"]
    return names


def _validate_dotted_name(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"{name} is not a Python name")
    return name


def _validate_margin(margin: Any) -> Any:
    is_number = type(margin) in (int, float) and 0 <= margin < 1e150
    if not (is_number or (isinstance(margin, str) and re.fullmatch(r"\d{1,3}(\.\d{1,9})?%", margin))):
        raise ValueError("write a number that is not negative, such as 0.01, or a percentage, such as 5%")
    return margin if float(str(margin).removesuffix("%")) else 0.0


def build_choice_validator(*choices: str) -> BeforeValidator:
    """Return a case-insensitive validator of choices, whose error suggests the closest match."""

    def validate_choice(value: Any) -> Any:
        if str(value).lower() not in choices:
            closest_match = get_close_matches(str(value).lower(), choices, 1, 0)[0]
            raise ValueError(f"{value} is not one of {', '.join(choices)}; did you mean {closest_match}?")
        return str(value).lower()

    return BeforeValidator(validate_choice)


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
NameList = Annotated[list[Text], BeforeValidator(_parse_name_list)]
DottedName = Annotated[Text, AfterValidator(_validate_dotted_name)]
RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]
MetricName = Annotated[Text, StringConstraints(max_length=64)]
Direction = Annotated[Literal["maximize", "minimize"], build_choice_validator("maximize", "minimize")]
ByteSize = Annotated[int, BeforeValidator(_parse_byte_size)]


class Judge(Section):
    file: RelativePath = Field(
        default="judge/judge.py",
        description="The file that defines [`evaluate`](judge-api.md). Its directory is hidden from "
        "candidates.",
    )
    direction: Annotated[Literal["maximize", "minimize"], build_choice_validator("maximize", "minimize")] = (
        Field(default="maximize", description="Whether a higher or a lower score is better.")
    )
    unit: Annotated[Literal["score", "speedup"], build_choice_validator("score", "speedup")] = Field(
        default="score",
        exclude_if=lambda unit: unit == "score",  # keeps the evaluation fingerprints of other experiments
        description="`speedup` declares that a score is the initial program's run time divided by the "
        "candidate's. Such scores are averaged and compared as ratios, and shown as `1.56x faster`.",
    )
    public_cases: Annotated[PositiveInt, Field(le=100_000)] = Field(
        default=3,
        description="The number of public cases, which guide the search. With `public_dir`, the default "
        "is every file.",
    )
    holdout_cases: Annotated[PositiveInt, Field(le=100_000)] = Field(
        default=20,
        description="The minimum number of cases that a challenger must run to win "
        "[its trial](../explanation/trial.md). If unset, it is 300, or as many as fit in a minute, and at "
        "least 20. With `holdout_dir`, if `max_holdout_cases` is unset too, it is every file that is not "
        "reserved for the final comparison. The value 1 declares that there is only one problem.",
    )
    max_holdout_cases: Annotated[PositiveInt, Field(le=100_000)] | None = Field(
        default=None,
        description="The number of cases after which an undecided trial ends without a promotion. If "
        "unset, it is 500, or four times `holdout_cases` if that is more.",
    )
    min_gain: float = Field(
        default=0,
        ge=0,
        description="A challenger's mean gain over the champion must be above this value. With `unit: "
        "speedup` it is relative, so 0.02 is about 2%.",
    )
    public_dir: Text | None = Field(
        default=None,
        description="A directory with one file for each public case. It may be outside the experiment.",
    )
    holdout_dir: Text | None = Field(
        default=None,
        description="A directory with one file for each holdout case. It may be outside the experiment.",
    )
    objectives: dict[MetricName, Direction] = Field(
        default_factory=dict,
        description="[Several of the judge's metrics](../how-to/balance-objectives.md) to improve at once, each "
        "with its direction, such as `{accuracy: maximize, seconds: minimize}`. The first is also the score.",
    )
    margins: dict[MetricName, Annotated[float | str, BeforeValidator(_validate_margin)]] = Field(
        default_factory=dict,
        description="The loss in an objective that still counts as "
        "[no worse](../explanation/trial.md#several-objectives): "
        "a number in its unit, or a percentage of the champion's value, such as `{seconds: 5%}`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _infer_direction(cls, values: Any) -> Any:
        objectives = values.get("objectives") if isinstance(values, dict) else None
        direction = str(next(iter(objectives.values()), "")).lower() if isinstance(objectives, dict) else ""
        if direction in ("maximize", "minimize") and values.get("direction") is None:
            return values | {"direction": direction}
        return values

    @model_validator(mode="after")
    def _validate_objectives(self) -> Self:
        if unknown_names := [name for name in self.margins if name not in self.objectives]:
            raise ValueError(f"margins names {unknown_names[0]}, which is not among the objectives")
        if not (objectives := self.list_objectives()):
            return self
        if not 2 <= len(objectives) <= MAX_OBJECTIVES:
            raise ValueError(
                f"objectives takes 2 to {MAX_OBJECTIVES} metrics; return a single one as the score"
            )
        if self.is_speedup:
            raise ValueError("objectives cannot be combined with `unit: speedup`")
        if objectives[0].direction != self.direction:
            raise ValueError(
                f"direction contradicts the first objective, {objectives[0].name}; remove direction"
            )
        return self

    def list_objectives(self) -> list[Objective]:
        return list_objectives(self.objectives, self.margins)

    @property
    def sign(self) -> int:
        """1 or -1, such that a higher `sign * score` is better."""
        return 1 if self.direction == "maximize" else -1

    @model_validator(mode="after")
    def _validate_unit(self) -> Self:
        if self.is_speedup and self.direction != "maximize":
            raise ValueError("with `unit: speedup` a higher score is better, so `direction` must be maximize")
        return self

    @property
    def is_speedup(self) -> bool:
        return self.unit == "speedup"


class Limits(Section):
    seconds: float = Field(
        default=30,
        gt=0,
        le=86_400 * 7,
        description="The timeout for one case or one gate. Project tests get [a measured "
        "timeout](project-tests.md#failures-flaky-tests-and-timeouts) instead.",
    )
    memory: Annotated[ByteSize, Field(ge=32 << 20)] = Field(
        default=512 << 20, description="The memory limit of each container. There is no swap."
    )
    cpus: float = Field(
        default=1,
        ge=0.01,
        description="The CPU limit of each container. The thread counts of numerical libraries follow it.",
    )
    pids: int = Field(
        default=64,
        ge=8,
        le=1 << 15,
        description="The maximum number of processes and threads in each container.",
    )
    scratch: ByteSize = Field(
        default=64 << 20, description="The size of `/tmp`, and of `/dev/shm`, in each container."
    )


class ImageChoice(Section):
    base: Text | None = Field(
        default=None,
        description="The Docker image to build on. If unset, Ratchet builds [a "
        "base](images.md#the-default-base) from the host's Python.",
    )


class Data(Section):
    path: Text = Field(
        description="The directory on the host. It is mounted at `/data/NAME`, where `NAME` is its last "
        "component."
    )
    side: Annotated[Literal["judge", "candidate"], build_choice_validator("judge", "candidate")] = Field(
        description="The container that can read the directory."
    )


class Experiment(Section):
    goal: Text = Field(description="What a better program does, in words. Models read it.")
    evolvable: Annotated[list[RelativePath], BeforeValidator(_parse_name_list), Field(min_length=1)] = Field(
        description="The files, directories and globs (`*`, `?`, `**`) that candidates may change. Each "
        "file may be at most 1 MB. No glob overrides [the protected "
        "paths](replies.md#the-write-boundary)."
    )
    entry: RelativePath | None = Field(
        default=None,
        description="The module whose names the judge calls as `candidate.name`. If unset, it is the "
        "first evolvable file.",
    )
    contract: Annotated[list[DottedName], BeforeValidator(_parse_name_list)] | None = Field(
        default=None,
        description="The names that must keep their signatures. If unset, they are the public functions "
        "and classes of `entry`.",
    )
    imports: Annotated[list[DottedName], BeforeValidator(_parse_imports)] | None = Field(
        default=None,
        description="The modules that candidates may import, besides the experiment's own. If unset, they "
        "are the harmless standard modules and the requirements. The value `any` turns off "
        "the `policy` gate. A package that is not installed may be imported in a `try` statement.",
    )
    requirements: NameList = Field(
        default_factory=list,
        description="The packages to install in [the image](images.md#requirements). Each must be "
        "available as a wheel.",
    )
    acceptance: Annotated[list[RelativePath], BeforeValidator(_parse_name_list)] = Field(
        default=[ACCEPTANCE],
        description="The directories and files of [acceptance tests](judge-api.md#acceptance-tests), "
        "which are hidden from candidates.",
    )
    project_tests: Annotated[list[RelativePath], BeforeValidator(_parse_suite_paths)] | None = Field(
        default=None,
        description="The directories and files of [the project's own test suite](project-tests.md), or "
        "`true` for all that pytest collects.",
    )
    test_requirements: NameList | None = Field(
        default=None,
        description="The packages that [the project tests need](project-tests.md#test-dependencies), as "
        "wheels. If unset, they are those that the project declares.",
    )
    image: ImageChoice = Field(
        default_factory=ImageChoice, description="The image that every container runs."
    )
    judge: Judge = Field(default_factory=Judge, description="How candidates are scored.")
    limits: Limits = Field(default_factory=Limits, description="The resources that each container may use.")
    isolation: Annotated[Literal["warm", "fresh"], build_choice_validator("warm", "fresh")] = Field(
        default="warm",
        description="`warm` reuses containers between candidates, and `fresh` gives each candidate new "
        "ones. A trial always gets new containers.",
    )
    runtime: Text | None = Field(
        default=None,
        description="An [OCI runtime](../explanation/threat-model.md#another-runtime), such as `runsc`. "
        "If unset, it is Docker's default.",
    )
    data: list[Data] = Field(
        default_factory=list,
        description="A list of directories to mount read-only, such as `{path: ~/corpus, side: judge}`.",
    )
