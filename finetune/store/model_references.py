"""Model references. NAME:3 is immutable, NAME@ALIAS can be reassigned, and a bare NAME means NAME@production."""

import re

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from finetune.store.tables import Alias, Version

DEFAULT_ALIAS = "production"
_REFERENCE_PATTERN = re.compile(r"(?P<name>[^:@]+)(:(?P<number>[1-9][0-9]{0,8})|@(?P<alias>.+))?")
_VERSION_ID_PATTERN = re.compile(r"(?P<name>[^:/]+):(?P<number>[0-9]{1,9})")
LIVE_VERSIONS = select(Version).where(~Version.deleted)
_VERSIONS_BY_NAME = LIVE_VERSIONS.where(Version.name == bindparam("name"))
_VERSION_BY_NUMBER = _VERSIONS_BY_NAME.where(Version.number == bindparam("number"))
_VERSION_BY_ALIAS = _VERSIONS_BY_NAME.join(Alias).where(Alias.alias == bindparam("alias"))


def format_version_id(version: Version) -> str:
    return f"{version.name}:{version.number}"


def parse_version_id(reference: str) -> tuple[str, int] | None:
    """Return the name and the number if `reference` has the form NAME:VERSION, whether or not that version exists."""
    match = _VERSION_ID_PATTERN.fullmatch(reference)
    return (match["name"], int(match["number"])) if match else None


def find_version(session: Session, reference: str) -> Version | None:
    """Return the version that `reference` resolves to, or None if it is malformed, unknown or deleted."""
    if not (match := _REFERENCE_PATTERN.fullmatch(reference)):
        return None
    if match["number"]:
        return session.scalar(_VERSION_BY_NUMBER, {"name": match["name"], "number": int(match["number"])})
    return session.scalar(_VERSION_BY_ALIAS, {"name": match["name"], "alias": match["alias"] or DEFAULT_ALIAS})
