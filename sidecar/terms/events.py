"""The values of `kind` in the `events` table."""

from enum import StrEnum


class EventKind(StrEnum):
    """What happened. docs/format.md says what each means. A run may hold other kinds too."""

    # From capture.
    SITES = "sites"
    NOT_CAPTURED = "not_captured"
    CAPTURE_ERROR = "capture_error"
    NO_MATCH = "no_match"
    PINNING_FAILED = "pinning_failed"
    RULES = "rules"
    NONFINITE_OUTPUT = "nonfinite_output"
    INCIDENTS_OMITTED = "incidents_omitted"
    CHAINED_PASSES = "chained_passes"
    WIRING = "wiring"
    LEARNING = "learning"
    READS_FUTURE = "reads_future"
    SUBGROUP = "subgroup"
    JOINED_EARLY = "joined_early"
    RANKS_UNPAIRED = "ranks_unpaired"

    # From a rank's client.
    NO_SHARED_MEMORY = "no_shared_memory"
    EVENTS_OMITTED = "events_omitted"
    ROWS_OMITTED = "rows_omitted"

    # From the sidecar, about a rank.
    RANK_JOINED = "rank_joined"
    RANK_CLOSED = "rank_closed"
    RANK_LOST = "rank_lost"
    RANK_STOPPED = "rank_stopped"
    RANK_RETURNED = "rank_returned"
    WATCHED_AGAIN = "watched_again"
    LATE = "late"
    REFUSED = "refused"

    # From the sidecar, about itself and the run.
    SETTINGS_CHANGED = "settings_changed"
    COMMAND_ENDED = "command_ended"
    SIDECAR_RESTARTED = "sidecar_restarted"
    RECOVERED = "recovered"
    SIDECAR_STOPPED = "sidecar_stopped"
    FOLDER_MOVED = "folder_moved"
    DISK_FULL = "disk_full"
    WRITE_FAILED = "write_failed"
    JOURNAL_TORN = "journal_torn"
    JOURNAL_DAMAGED = "journal_damaged"
    RECORDS_LOST = "records_lost"
