"""Which of Headrace's extras are installed."""

import re
from importlib import metadata

_REQUIREMENT = re.compile(r"""([\w.-]+)(?:\[([^]]*)\])?[^;]*;\s*extra == ['"]([\w-]+)['"]""")


def lacking() -> dict[str, list[str]]:
    """Each extra, with its packages that are not installed."""
    needs: dict[str, list[tuple[str, str | None]]] = {}
    for match in filter(None, map(_REQUIREMENT.fullmatch, metadata.requires("headrace") or ())):
        needs.setdefault(match[3], []).append((match[1], match[2]))

    def packages(extra: str) -> set[str]:
        within = (
            each.strip() for name, extras in needs[extra] if name == "headrace" for each in str(extras).split(",")
        )
        return {name for name, _ in needs[extra] if name != "headrace"}.union(*map(packages, within))

    wanted = {extra: packages(extra) for extra in needs if extra != "dev"}
    absent = {name for name in set().union(*wanted.values()) if not _is_installed(name)}
    return {extra: sorted(names & absent) for extra, names in wanted.items()}


def _is_installed(package: str) -> bool:
    try:
        metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return False
    return True
