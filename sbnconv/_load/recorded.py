"""A model that keeps its config has this class in its pickle, so the path may never change."""

from typing import Any


class Settings(dict[Any, Any]):
    """A config that a constructor may read by key or by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]
