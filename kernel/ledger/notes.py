"""The `notes` table: what an agent leaves for later attempts. `PublicHistory` reads it."""

from .repository import BranchScopedRepository


class NoteRepository(BranchScopedRepository):
    def save_note(self, candidate_id: int, text: str) -> None:
        """Saving the same note again does nothing, so a resumed tool call adds no duplicate."""
        self._database.fetch_all(
            "INSERT OR IGNORE INTO notes (branch, layer, candidate, text) "
            "SELECT branch, layer, id, ? FROM candidates WHERE id = ?",
            text,
            candidate_id,
        )
