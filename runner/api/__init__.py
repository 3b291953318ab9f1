"""The public API, used by the command line, the MCP server and `import ratchet`.

A name's module is imported when the name is first used, so that `--help` and `status` start quickly.
"""

TYPE_CHECKING = False  # `typing` would take longer to import than all of this
if TYPE_CHECKING:
    # isort: off
    from ...kernel.errors import HostError as HostError, UsageError as UsageError
    from .run_evolution import Event as Event, evolve as evolve
    from .spec import (
        auto as auto,
        continue_interview as continue_interview,
        evaluate as evaluate,
        qa as qa,
        ralph as ralph,
        resume as resume,
        run as run,
        seed_from as seed_from,
        start_interview as start_interview,
        unstuck as unstuck,
    )
    from ..authoring.audit import Audit as Audit, audit as audit
    from ..commands.cancel import Cancellation as Cancellation, cancel as cancel
    from ..authoring.verify import Verification as Verification, verify as verify
    from ..authoring.attempt import Attempt as Attempt, attempt as attempt
    from .run_speedup import SpeedupResult as SpeedupResult, speedup as speedup
    from ..common.speedup import Speedup as Speedup
    from .run_submission import submit as submit
    from ..reporting.submission import Submission as Submission
    from ..commands.doctor import Diagnosis as Diagnosis, doctor as doctor
    from ..commands.harvest import Harvest as Harvest, harvest as harvest
    from ..commands.importing import Imported as Imported, import_task as import_task
    from ..llm.providers.base import ModelError as ModelError
    from ..commands.replay import Replay as Replay, replay as replay
    from ..reporting.report import Report as Report, markdown as markdown, report as report
    from ..reporting.show import (
        CandidateView as CandidateView,
        GenerationView as GenerationView,
        show_candidate as show_candidate,
        show_generation as show_generation,
    )
    from ..spec.advice import Advice as Advice, Quality as Quality
    from ..spec.interview import Interview as Interview
    from ..spec.seed_registry import SeedFile as SeedFile
    from ..spec.workflow import Result as Result
    from ..spec.session import Caller as Caller
    from ..authoring.init import Started as Started, init as init
    from ..reporting.status import Status as Status, status as status
    from ...sandbox.errors import ImageError as ImageError, SandboxError as SandboxError
    # isort: on
else:
    _NAMES = {
        "ratchet.kernel.errors": "HostError UsageError",
        "ratchet.runner.api.run_evolution": "Event evolve",
        "ratchet.runner.api.spec": (
            "auto continue_interview evaluate qa ralph resume run seed_from start_interview unstuck"
        ),
        "ratchet.runner.authoring.audit": "Audit audit",
        "ratchet.runner.commands.cancel": "Cancellation cancel",
        "ratchet.runner.authoring.verify": "Verification verify",
        "ratchet.runner.authoring.attempt": "Attempt attempt",
        "ratchet.runner.api.run_speedup": "SpeedupResult speedup",
        "ratchet.runner.common.speedup": "Speedup",
        "ratchet.runner.api.run_submission": "submit",
        "ratchet.runner.reporting.submission": "Submission",
        "ratchet.runner.commands.doctor": "Diagnosis doctor",
        "ratchet.runner.commands.harvest": "Harvest harvest",
        "ratchet.runner.commands.importing": "Imported import_task",
        "ratchet.runner.llm.providers.base": "ModelError",
        "ratchet.runner.commands.replay": "Replay replay",
        "ratchet.runner.reporting.report": "Report markdown report",
        "ratchet.runner.reporting.show": "CandidateView GenerationView show_candidate show_generation",
        "ratchet.runner.spec.advice": "Advice Quality",
        "ratchet.runner.spec.interview": "Interview",
        "ratchet.runner.spec.seed_registry": "SeedFile",
        "ratchet.runner.spec.workflow": "Result",
        "ratchet.runner.spec.session": "Caller",
        "ratchet.runner.authoring.init": "Started init",
        "ratchet.runner.reporting.status": "Status status",
        "ratchet.sandbox.errors": "ImageError SandboxError",
    }
    _MODULE_BY_NAME = {name: module for module, names in _NAMES.items() for name in names.split()}
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name):
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"Ratchet's API has no {name!r}")
        return getattr(__import__(_MODULE_BY_NAME[name], fromlist=[name]), name)

    def __dir__():
        return __all__
