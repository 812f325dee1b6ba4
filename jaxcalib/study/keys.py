"""What the tables of a study file share: the forms of their values, and their checks."""

import math
from itertools import cycle, islice
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from jaxcalib._util.text import suggestion
from jaxcalib.tables.numerals import is_number, parse
from jaxcalib.tables.text_files import is_workbook

Positive = Annotated[float, Field(gt=0)]
Listed = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
Texts = Annotated[list[str], Listed]
AsText = BeforeValidator(lambda given: str(given) if type(given) in (int, float) else given)


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


Word = BeforeValidator(lambda given: letters(given) if isinstance(given, str) else given)


class Section(BaseModel):
    """A table of the study file, which refuses a key that it does not know."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def known(cls) -> list[str]:
        """The keys that it may have."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.known():
                homes = [name for name, table in SECTIONS.items() if key in table.known()]
                places = " or ".join(f"[{name}]" for name in homes)
                mend = f"it belongs in {places}." if homes else suggestion(key, cls.known())
                raise ValueError(f"{key!r} is not a key here; {mend}")
        return given


# Each section by its name, to say where a misplaced key belongs.
SECTIONS: dict[str, type[Section]] = {}


def _code(given: Any) -> Any:
    """A code in quotes, such as "-9999", is the number; NaN is missing in any case."""
    if isinstance(given, str) and is_number(given):
        return parse(given, ".")
    return str(given) if isinstance(given, float) and not math.isfinite(given) else given


Codes = Annotated[list[Annotated[float | str, BeforeValidator(_code)]], Listed]
DateOrder = Annotated[Literal["dmy", "mdy", "ymd"], Word]


class TableOptions(Section):
    """What a user may say about the tables that a section names."""

    sheet: Annotated[list[Annotated[str, AsText]], Listed] | None = None
    missing: Codes | None = None
    not_missing: Annotated[list[float], Listed] | None = None
    decimal: Literal[".", ","] | None = None

    def places(self, files: list[str]) -> list[tuple[str, str | None]]:
        """Each table's file and sheet. One sheet goes with every workbook, and vice versa."""
        books, sheets = list(filter(is_workbook, files)), self.sheet or []
        if not sheets or not files:
            return [(file, None) for file in files]
        if not books or (1 not in (len(books), len(sheets)) and len(books) != len(sheets)):
            raise ValueError(
                f"sheet names {len(sheets)} sheet(s) for {len(books)} workbook(s) among "
                f"{', '.join(files)}. Name one for each workbook, or delete the key."
            )
        places: list[tuple[str, str | None]] = []
        following = cycle(sheets)
        for file in files:
            count = len(sheets) if len(books) == 1 else 1
            chosen = islice(following, count) if is_workbook(file) else [None]
            places += [(file, sheet) for sheet in chosen]
        return places
