"""The usual names of columns, and ids that must be unique."""

from dloss_hf.files.errors import DlossError
from dloss_hf.files.tables import Row

ID_COLUMNS = ("id", "uid", "sample id", "study id", "study", "VolumeName", "report id", "accession number")
TEXT_COLUMNS = ("text", "findings", "Findings_EN", "report", "report text")
PATIENT_COLUMNS = ("patient", "patient id", "subject id")


class UniqueIds:
    """Reads each row's id as typed, and refuses one that is missing or was seen before."""

    def __init__(self, column: str) -> None:
        self._column = column
        self._first_seen: dict[str, str] = {}

    def read(self, row: Row) -> str:
        value = row.text(self._column)
        if not value:
            raise DlossError(
                f"{row.where}: the id in column {self._column!r} is empty. Give every row an id."
            )
        if value in self._first_seen:
            # A wrongly chosen column may hold reports, which stay out of messages.
            shown = f" {value!r}" if value.count(" ") < 3 else ""
            raise DlossError(
                f"{row.where}: duplicate id{shown} in column {self._column!r}, first used at "
                f"{self._first_seen[value]}. Ids must be unique."
            )
        self._first_seen[value] = row.where
        return value
