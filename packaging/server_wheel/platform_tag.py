"""The wheel holds no Python extension, so it suits every Python on its platform."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformTag(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(tag="py3-none-manylinux_2_28_x86_64", pure_python=False)
