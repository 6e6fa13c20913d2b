"""Three-way merge of a handle's networks with those in a file."""

from casper_jax.store.records import MAX_SUPERSEDED, Record, RootPayload, StoreState, digest_version
from continual_jax.errors import UserError, require

_REMEDY = "load it and add again, or pass overwrite=True"


def merge_states(
    base_state: StoreState | None, local_state: StoreState, file_state: StoreState, label: str
) -> StoreState:
    """Returns a state with the changes of both `local_state` and `file_state`.

    A network is dropped or replaced only if one side's `superseded` lists it, or it changed locally
    since `base_state`. Absence alone is not enough, since a file can be deleted and created again.

    Args:
      base_state: the file as the handle last read or wrote it, or None if it has done neither.
      local_state: the handle's state.
      file_state: the file's current state.
      label: the file's name in error messages.

    Raises:
      UserError: if the settings differ, or both sides changed one network or refitted the root.
    """
    require(
        local_state.settings == file_state.settings,
        f"{label} holds a store of other settings: {_REMEDY}",
    )
    local_superseded, file_superseded = set(local_state.superseded), set(file_state.superseded)
    is_history_complete = len(file_state.superseded) < MAX_SUPERSEDED

    def choose_record(name: str) -> Record | None:
        local_record, file_record = local_state.entries.get(name), file_state.entries.get(name)
        base_record = base_state.entries.get(name) if base_state else None
        if file_record in (local_record, base_record):
            return local_record
        local_version, file_version, base_version = (
            record and digest_version(name, record)
            for record in (local_record, file_record, base_record)
        )
        if base_state is None and file_version in local_superseded:
            return local_record
        # Equal versions differ only in their `error`.
        if local_record == base_record and (
            local_version in (None, file_version) or local_version in file_superseded
        ):
            return file_record
        if file_record is None and base_version not in file_superseded and is_history_complete:
            return local_record
        raise UserError(f"{label} now holds another version of {name!r}, or none: {_REMEDY}")

    names = file_state.entries | local_state.entries
    entries = {name: record for name in names if (record := choose_record(name))}
    # A network in a root is valid only with the root that it was checked against.
    root_entries = {
        name: entry for name, entry in entries.items() if isinstance(entry.payload, RootPayload)
    }
    compatible_states = [
        s
        for s in (local_state, file_state)
        if all(s.entries.get(n) == e for n, e in root_entries.items())
    ]
    require(compatible_states, f"the root in {label} has been refitted meanwhile: {_REMEDY}")
    root_state = (
        compatible_states[-1]
        if local_state.root == (base_state and base_state.root)
        else compatible_states[0]
    )
    starts = file_state.starts | local_state.starts
    bases = {**file_state.bases, **local_state.bases}
    merged_state = root_state._replace(
        starts=starts, entries=entries, bases=bases, superseded=local_state.superseded
    )
    return overwrite_state(merged_state, file_state).drop_unused_data()


def overwrite_state(local_state: StoreState, file_state: StoreState) -> StoreState:
    """Returns `local_state` with the versions that it replaces in `file_state` marked superseded.

    This prevents another handle's merge from restoring them.
    """
    superseded = tuple(dict.fromkeys(file_state.superseded + local_state.superseded))
    return local_state._replace(superseded=superseded).record_superseded(file_state.entries)
