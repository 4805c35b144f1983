"""What run.json learns from the ranks: their command and settings, and their steering rules."""

from typing import Any

_MOST_RULES = 1000  # the `rules` events have them all


class About:
    """Gathers what the ranks say of their job, until it has been written to run.json."""

    def __init__(self) -> None:
        self._has_heard = False
        self._job: dict[str, Any] | None = None
        self._rules: list[dict[str, Any]] = []

    def add_job(self, about: dict[str, Any]) -> None:
        """Takes a rank's description of its job. Only the first counts."""
        if about and not self._has_heard:
            self._has_heard, self._job = True, about

    def add_rules(self, detail: dict[str, Any]) -> None:
        """Takes the detail of a `rules` event."""
        rules = detail.get("rules")
        if isinstance(rules, list):
            model = {"model": detail.get("model")}
            self._rules += [model | rule for rule in rules if isinstance(rule, dict)]

    def changes(self, manifest: dict[str, Any], job: str | None) -> dict[str, Any]:
        """The fields of run.json that are to be written."""
        fields: dict[str, Any] = {}
        if self._job is not None:
            fields |= _job_fields(self._job, manifest)
            fields["job"] = manifest.get("job") or job
        if self._rules:
            rules = fields["rules"] = list(manifest.get("rules") or [])
            for rule in self._rules:
                if len(rules) < _MOST_RULES and rule not in rules:  # every rank sends them
                    rules.append(rule)
        return fields

    def written(self) -> None:
        """Forgets what `changes` gave."""
        self._job, self._rules = None, []


def _job_fields(about: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    """A rank's command, settings and torch version."""
    command, chosen, versions = (about.get(key) for key in ("command", "settings", "versions"))
    torch = versions.get("torch") if isinstance(versions, dict) else None
    words = [str(word) for word in command] if isinstance(command, list) else None
    return {
        "command": manifest.get("command") or words,
        "settings": chosen if isinstance(chosen, dict) else {},
        "versions": {**manifest.get("versions", {}), "torch": torch},
    }
