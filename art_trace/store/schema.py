"""The database's tables and views, and the steps from each format version to the next."""

from __future__ import annotations

from importlib import resources
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection

from art_trace.store.folder import StoreError

MIGRATIONS = ("001_tables.sql",)
"""File n takes the tables from version n - 1 to n. A released one never changes; add another.

Views hold no data, so `views.sql` is simply run again after any migration.
"""


def is_current(db: DuckDBPyConnection, store: Path) -> bool:
    return _version(db, store) == len(MIGRATIONS)


def migrate(db: DuckDBPyConnection, start: int) -> None:
    """Go from version `start` to the current one, all or nothing."""
    db.begin()
    for name in (*MIGRATIONS[start:], "views.sql"):
        db.execute(_script(name))
    db.execute("UPDATE internal.format SET version = ?", [len(MIGRATIONS)])
    db.commit()


def upgrade(db: DuckDBPyConnection, store: Path) -> None:
    if (version := _version(db, store)) < len(MIGRATIONS):
        migrate(db, version)


def _script(name: str) -> str:
    return (resources.files(__package__) / "sql" / name).read_text(encoding="utf-8")


def _version(db: DuckDBPyConnection, store: Path) -> int:
    try:
        [(version,)] = db.execute("SELECT version FROM internal.format").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException, ValueError):
        raise StoreError(
            f"The database in {store} is not an art-trace store. Choose another folder."
        ) from None
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store at {store} has format {version}, and this art-trace reads up to "
            f"{len(MIGRATIONS)}. Upgrade it: pip install --upgrade art-trace"
        )
    return int(version)
