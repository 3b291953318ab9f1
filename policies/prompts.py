"""The evolvable part of each prompt. Ratchet adds the goal, the rules, the scores and the reply format."""

RECENT = 40  # History entries that are read.
NOTES = 4  # Lines under each heading.
NOTE_CHARS = 240
STRATEGY_CHARS = 2000
IMPROVEMENT_CHARS = 70000
REVIEW_CHARS = 20000
LANGUAGES = {"py": "python", "c": "c", "h": "c", "cpp": "cpp", "rs": "rust", "js": "javascript"}


def build_improvement_prompt(files, strategy, history):
    """Show the files, what earlier attempts taught, and what to try now."""
    worked, failed, errors = [], [], []
    for entry in reversed(history[-RECENT:]):
        gain = entry.get("gain")
        if entry.get("error"):
            errors.append(entry)
        elif gain is not None and entry.get("note"):
            (worked if gain > 0 else failed).append(entry)
    worked.sort(key=lambda entry: -entry["gain"])
    sections = [
        "# Current files\n\n" + show_files(files, IMPROVEMENT_CHARS),
        bullets("Earlier changes that helped (maybe in other versions of the program)", worked, describe),
        bullets("Recent changes that did not help", failed, describe),
        bullets("Recent errors to avoid", errors, lambda entry: entry["error"]),
        "# What to try now\n\n" + strategy[:STRATEGY_CHARS],
        "That is a suggestion: leave it if it does not apply here, or if you see a clearly larger gain. "
        "Find what limits the score, and make one coherent change to that. Renaming and comments gain nothing.",
    ]
    return "\n\n".join(section for section in sections if section)


def build_review_prompt(original, modified, strategy):
    """Give the reviewer the author's intent, and the changed files as context for the diff."""
    sections = [
        "# What the author was asked to try\n\n" + strategy[:STRATEGY_CHARS],
        "The author need not have followed that advice. Check that the gain is honestly earned.",
    ]
    if modified:
        sections.append("# The changed files, as they now are\n\n" + show_files(modified, REVIEW_CHARS))
    deleted = [path for path in original if path not in modified]
    if deleted:
        sections.append("Deleted: " + ", ".join(deleted)[:STRATEGY_CHARS])
    return "\n\n".join(sections)


def show_files(files, room):
    """Each file that fits, under its path, in a fence longer than any inside it."""
    blocks, left_out = [], []
    for path, text in files.items():
        fence = "```"
        while fence in text:
            fence += "`" * (len(fence) // 2)
        language = LANGUAGES.get(path.rpartition(".")[2], "")
        ending = "" if text.endswith("\n") else "\n"
        block = f"{path}\n{fence}{language}\n{text}{ending}{fence}"
        if len(block) <= room:
            blocks.append(block)
            room -= len(block)
        else:
            left_out.append(path)
    if left_out:
        blocks.append("Too large to show: " + ", ".join(left_out)[:NOTE_CHARS])
    return "\n\n".join(blocks)


def bullets(heading, entries, line_for):
    """A heading over the first few different lines, or nothing."""
    lines = []
    for entry in entries:
        line = "- " + " ".join(line_for(entry)[:NOTE_CHARS].replace("```", "").split())
        if line not in lines:
            lines.append(line)
        if len(lines) == NOTES:
            break
    return "\n".join([f"# {heading}\n", *lines]) if lines else ""


def describe(entry):
    """One attempt: its note and its gain."""
    return f"{entry['note']} (gain {entry['gain']:+.3g})"
