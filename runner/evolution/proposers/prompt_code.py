"""The code and the profile that a layer's prompts show."""

import threading
from random import Random

from ....kernel.file_trees import Files
from ...common.profile import Profile
from ...llm.file_selection import MAX_FILES_CHARS, fits_one_prompt, select_prompt_files
from ...llm.profile_text import format_profile
from ...llm.prompts import PromptContext
from ...runtime.profiling import profile_program
from ...runtime.task_evaluator import TaskEvaluator


class PromptCode:
    """Profiles the champion once, and only if a prompt needs it. Each promotion builds a new instance."""

    def __init__(self, task_evaluator: TaskEvaluator, context: PromptContext, champion_files: Files) -> None:
        self.context, self._task_evaluator, self._champion_files = context, task_evaluator, champion_files
        self._profile: Profile | None = None
        self._lock = threading.Lock()

    def select_files(
        self, files: Files, rng: Random | None = None, max_chars: int = MAX_FILES_CHARS
    ) -> Files:
        needs_profile = self.context.is_time_optimized or not fits_one_prompt(files, max_chars)
        return select_prompt_files(
            files,
            " ".join([self.context.goal, *self.context.contract]),
            profile=self._get_profile() if needs_profile else None,
            # The champion's profile does not cover what another parent has changed.
            priority_paths=[path for path, text in files.items() if text != self._champion_files.get(path)],
            rng=rng,
            max_chars=max_chars,
        )

    def format_profile(self) -> str:
        """Return an empty text unless time is optimized and profiling succeeded."""
        if not (self.context.is_time_optimized and (profile := self._get_profile()).functions):
            return ""
        return format_profile(profile, self._champion_files)

    def _get_profile(self) -> Profile:
        with self._lock:
            self._profile = self._profile or profile_program(self._task_evaluator, self._champion_files)
            return self._profile
