"""Copy an immutable object whose constructor checks its input, without running that again."""

import copy
from typing import Any


def with_fields[Module](module: Module, **fields: Any) -> Module:
    """A copy of `module` with other values in these `fields`, static ones too."""
    changed = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed
